// RUN: ktir-opt %s --split-input-file --ktir-peel-reductions | FileCheck %s
// RUN: ktir-opt %s --split-input-file --ktir-peel-reductions --ktir-peel-reductions | FileCheck %s

!sums = tensor<64xf16, #ktir.sticks<1x64x64, [-1, 0, -1]>>
!long = tensor<64x1024xf16, #ktir.sticks<16x64x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "over_the_span_limit"
// CHECK: %[[LOW:.+]] = ktir.compute sum(%0[i, j]) -> [i] for (i: 64, reduce j: 512)
// CHECK-NEXT: %[[HIGH:.+]] = ktir.compute sum(%0[i, j + 512]) -> [i] for (i: 64, reduce j: 512)
// CHECK-NEXT: ktir.compute add(%[[LOW]][i], %[[HIGH]][i]) {{.+}} {my.note}
module attributes {ktir.case = "over_the_span_limit", ktir.stage = "sticks", ktir.target = {cores = 1, span_bytes = 65536}} {
  func.func @main() {
    %x = ktir.empty : !long
    %y = ktir.compute sum(%x[i, j]) -> [i] for (i: 64, reduce j: 1024) {my.note} : !sums
    return
  }
}

// -----

// 32 cores can share 768 of the 786 sticks.
// CHECK-LABEL: ktir.case = "long_masked_row"
// CHECK: %[[BULK:.+]] = ktir.compute max(%0[i]) -> [] for (reduce i: 49152) :
// CHECK-NEXT: %[[TAIL:.+]] = ktir.compute max(%0[i + 49152]) -> [] for (reduce i: 1105) mask -inf
// CHECK-NEXT: ktir.compute maximum(%[[BULK]][], %[[TAIL]][])
module attributes {ktir.case = "long_masked_row", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : tensor<50257xf16, #ktir.sticks<786x64, [0, 0]>>
    %y = ktir.compute max(%x[i]) -> [] for (reduce i: 50257) mask -inf : tensor<f16, #ktir.sticks<1x64, [-1, -1]>>
    return
  }
}

// -----

!sums = tensor<64xf16, #ktir.sticks<1x64x64, [-1, 0, -1]>>
!long = tensor<64x1024xf16, #ktir.sticks<16x64x64, [1, 0, 1]>>

// Leaves alone: a sum that a split brings within the limit.
// CHECK-LABEL: ktir.case = "cores_can_share_it"
// CHECK: reduce j: 1024
// CHECK-NOT: ktir.compute
module attributes {ktir.case = "cores_can_share_it", ktir.stage = "sticks", ktir.target = {span_bytes = 65536}} {
  func.func @main() {
    %x = ktir.empty : !long
    %y = ktir.compute sum(%x[i, j]) -> [i] for (i: 64, reduce j: 1024) : !sums
    return
  }
}
