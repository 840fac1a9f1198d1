// RUN: ktir-opt %s --split-input-file --ktir-distribute-work | FileCheck %s

!x = tensor<512x1024xf16, #ktir.sticks<16x512x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "rows"
// CHECK-SAME: ktir.stage = "spmd"
// CHECK: cores(i / 32) :
module attributes {ktir.case = "rows", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 512, j: 1024) : !x
    return
  }
}

// -----

!x = tensor<67x256xf16, #ktir.sticks<4x67x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "prime_rows_leave_only_sticks"
// CHECK: cores(j / 4) :
module attributes {ktir.case = "prime_rows_leave_only_sticks", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 67, j: 256) : !x
    return
  }
}

// -----

!x = tensor<100x256xf16, #ktir.sticks<4x100x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "five_cores"
// CHECK: cores(i / 5) :
module attributes {ktir.case = "five_cores", ktir.stage = "sticks", ktir.target = {cores = 5}} {
  func.func @main() {
    %x = ktir.empty : !x
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 100, j: 256) : !x
    return
  }
}

// -----

!x = tensor<4x4096xf16, #ktir.sticks<64x4x64, [1, 0, 1]>>
!sums = tensor<4xf16, #ktir.sticks<1x4x64, [-1, 0, -1]>>

// CHECK-LABEL: ktir.case = "split_reduction_on_adjacent_cores"
// CHECK: cores(i / 4, j / 8) :
module attributes {ktir.case = "split_reduction_on_adjacent_cores", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    %y = ktir.compute sum(%x[i, j]) -> [i] for (i: 4, reduce j: 4096) : !sums
    return
  }
}

// -----

!a = tensor<512x4096xf16, #ktir.sticks<64x512x64, [1, 0, 1]>>
!b = tensor<4096x4096xf16, #ktir.sticks<64x4096x64, [1, 0, 1]>>
!c = tensor<512x4096xf16, #ktir.sticks<64x512x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "matmul"
// CHECK: cores(j / 8, i / 4) :
module attributes {ktir.case = "matmul", ktir.stage = "sticks"} {
  func.func @main() {
    %a = ktir.empty : !a
    %b = ktir.empty : !b
    %c = ktir.compute batchmatmul(%a[i, k], %b[k, j]) -> [i, j] for (i: 512, j: 4096, reduce k: 4096) : !c
    return
  }
}

// -----

!x = tensor<4x4096xf16, #ktir.sticks<64x4x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "span_split_is_not_enlarged"
// CHECK: cores(j / 2, i / 4) :
module attributes {ktir.case = "span_split_is_not_enlarged", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 4, j: 4096) cores(j / 2) : !x
    return
  }
}
