// RUN: ktir-opt %s --split-input-file --ktir-hoist-invariants | FileCheck %s
// RUN: ktir-opt %s --split-input-file --ktir-hoist-invariants --ktir-hoist-invariants | FileCheck %s

!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>

// The abs changes with the outer loop, so it leaves only the inner one.
// CHECK-LABEL: ktir.case = "out_of_both_loops"
// CHECK: %[[E:.+]] = ktir.compute exp
// CHECK-NEXT: ktir.compute neg(%[[E]][i, j])
// CHECK-NEXT: ktir.time_loop 2
// CHECK-NEXT: ktir.compute abs
// CHECK-NEXT: ktir.time_loop 3
// CHECK-NEXT: ktir.compute add
module attributes {ktir.case = "out_of_both_loops", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    %y = ktir.time_loop 2 carrying(%outer = %x) {
      %last = ktir.time_loop 3 carrying(%inner = %outer) {
        %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !x
        %n = ktir.compute neg(%e[i, j]) -> [i, j] for (i: 64, j: 128) : !x
        %size = ktir.compute abs(%outer[i, j]) -> [i, j] for (i: 64, j: 128) : !x
        %sum = ktir.compute add(%inner[i, j], %n[i, j]) -> [i, j] for (i: 64, j: 128) : !x
        %next = ktir.compute mul(%sum[i, j], %size[i, j]) -> [i, j] for (i: 64, j: 128) : !x
        ktir.yield %next
      }
      ktir.yield %last
    }
    return
  }
}

// -----

!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>
!row = tensor<1x128xf16, #ktir.sticks<2x1x64, [1, 0, 1]>>

// Leaves alone: an op that counts trips, one whose result is overwritten, and one that is yielded.
// CHECK-LABEL: ktir.case = "differs_between_trips"
// CHECK: ktir.time_loop 64
// CHECK-NEXT: ktir.compute exp
// CHECK-NEXT: ktir.compute neg
// CHECK-NEXT: ktir.compute identity
// CHECK-NEXT: ktir.compute abs
module attributes {ktir.case = "differs_between_trips", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    %y:2 = ktir.time_loop 64 {
      %e = ktir.compute exp(%x[i + t0, j]) -> [i, j] for (i: 1, j: 128) : !row
      %n = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !x
      %patched = ktir.compute identity(%e[i, j]) into %n[i, j] for (i: 1, j: 128)
      %size = ktir.compute abs(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !x
      ktir.yield %patched, %size
    }
    return
  }
}

// -----

!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>

// After three trips, its two values have traded places.
// CHECK-LABEL: ktir.case = "emptied_loop_goes"
// CHECK: ktir.compute exp
// CHECK-NEXT: ktir.compute sub(%1[i, j], %0[i, j])
module attributes {ktir.case = "emptied_loop_goes", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    %y = ktir.empty : !x
    %last:2 = ktir.time_loop 3 carrying(%p = %x, %q = %y) {
      %unused = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !x
      ktir.yield %q, %p
    }
    %z = ktir.compute sub(%last#0[i, j], %last#1[i, j]) -> [i, j] for (i: 64, j: 128) : !x
    return
  }
}
