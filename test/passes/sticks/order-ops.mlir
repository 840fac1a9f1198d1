// RUN: ktir-opt %s --split-input-file --ktir-order-ops | FileCheck %s
// RUN: ktir-opt %s --split-input-file --ktir-order-ops --ktir-order-ops | FileCheck %s

!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "depth_first"
// CHECK: ktir.compute exp(
// CHECK-NEXT: ktir.compute abs(
// CHECK-NEXT: ktir.compute neg(
// CHECK-NEXT: ktir.compute tanh(
module attributes {ktir.case = "depth_first", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !x
    %n = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !x
    %after_e = ktir.compute abs(%e[i, j]) -> [i, j] for (i: 64, j: 128) : !x
    %after_n = ktir.compute tanh(%n[i, j]) -> [i, j] for (i: 64, j: 128) : !x
    return
  }
}

// -----

!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>
!row = tensor<1x128xf16, #ktir.sticks<2x1x64, [1, 0, 1]>>

// Leaves alone: an op that reads a tensor before another overwrites it.
// CHECK-LABEL: ktir.case = "reader_before_overwriter"
// CHECK: ktir.compute exp(
// CHECK-NEXT: ktir.compute identity(
// CHECK-NEXT: ktir.compute add(
module attributes {ktir.case = "reader_before_overwriter", ktir.stage = "sticks"} {
  func.func @main() {
    %row = ktir.empty : !row
    %x = ktir.empty : !x
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !x
    %y = ktir.compute identity(%row[i, j]) into %x[i + 3, j] for (i: 1, j: 128)
    %sum = ktir.compute add(%y[i, j], %e[i, j]) -> [i, j] for (i: 64, j: 128) : !x
    return
  }
}

// -----

!row = tensor<1x128xf16, #ktir.sticks<2x1x64, [1, 0, 1]>>
!large = tensor<131072x128xf16, #ktir.sticks<2x131072x64, [1, 0, 1]>>
!line = tensor<128xf16, #ktir.sticks<2x64, [0, 0]>>

// The neg owes nothing to %e, so it runs before that is live.
// CHECK-LABEL: ktir.case = "small_work_leaves_a_large_chain"
// CHECK: ktir.compute neg(
// CHECK-NEXT: ktir.compute exp(
// CHECK-NEXT: ktir.compute sum(
module attributes {ktir.case = "small_work_leaves_a_large_chain", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !large
    %row = ktir.empty : !row
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 131072, j: 128) : !large
    %sum = ktir.compute sum(%e[i, j]) -> [j] for (reduce i: 131072, j: 128) : !line
    %n = ktir.compute neg(%row[0, j]) -> [j] for (j: 128) : !line
    %scale = ktir.compute mul(%sum[j], %n[j]) -> [j] for (j: 128) : !line
    %y = ktir.compute realdiv(%e[i, j], %scale[j]) -> [i, j] for (i: 131072, j: 128) : !large
    return
  }
}
