// RUN: ktir-opt %s --split-input-file --mlir-print-local-scope --ktir-absorb-copies | FileCheck %s

!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>
!both = tensor<128x128xf16, #ktir.sticks<2x128x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "op_writes_through_the_copy"
// CHECK: ktir.compute exp(%0[i, j]) into %1[i + 64, j] {{.+}} {my.copy, my.op}
// CHECK-NOT: identity
module attributes {ktir.case = "op_writes_through_the_copy", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    %both = ktir.empty : !both
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) {my.op} : !x
    %y = ktir.compute identity(%e[i, j]) into %both[i + 64, j] for (i: 64, j: 128) {my.copy}
    return
  }
}

// -----

!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>
!both = tensor<128x128xf16, #ktir.sticks<2x128x64, [1, 0, 1]>>

// Leaves alone: a copy that is not the only reader.
// CHECK-LABEL: ktir.case = "result_has_another_reader"
// CHECK: ktir.compute exp(%0[i, j]) -> [i, j]
// CHECK-NEXT: ktir.compute identity
module attributes {ktir.case = "result_has_another_reader", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    %both = ktir.empty : !both
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !x
    %y = ktir.compute identity(%e[i, j]) into %both[i + 64, j] for (i: 64, j: 128)
    %n = ktir.compute neg(%e[i, j]) -> [i, j] for (i: 64, j: 128) : !x
    return
  }
}

// -----

!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>
!both = tensor<128x128xf16, #ktir.sticks<2x128x64, [1, 0, 1]>>

// Leaves alone: a copy that takes only some of the rows.
// CHECK-LABEL: ktir.case = "copy_of_a_part"
// CHECK: ktir.compute exp(%0[i, j]) -> [i, j]
// CHECK-NEXT: ktir.compute identity
module attributes {ktir.case = "copy_of_a_part", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    %both = ktir.empty : !both
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !x
    %y = ktir.compute identity(%e[i, j]) into %both[i + 64, j] for (i: 32, j: 128)
    return
  }
}

// -----

!padded = tensor<64x128xf16, #ktir.sticks<2x80x64, [1, 0, 1]>>

// No op reaches the 16 spare rows, so they go.
// CHECK-LABEL: ktir.case = "padding_follows_the_new_writer"
// CHECK: ktir.compute exp({{.+}} #ktir.sticks<2x64x64,
// CHECK-NOT: identity
module attributes {ktir.case = "padding_follows_the_new_writer", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !padded
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !padded
    %y = ktir.compute identity(%e[i, j]) -> [i, j] for (i: 64, j: 128) : !padded
    return
  }
}

// -----

!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "carried_in_place"
// CHECK: %[[NEXT:.+]] = ktir.compute exp(%arg0[i, j])
// CHECK-NEXT: ktir.yield %[[NEXT]]
module attributes {ktir.case = "carried_in_place", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    %y = ktir.time_loop 4 carrying(%old = %x) {
      %e = ktir.compute exp(%old[i, j]) -> [i, j] for (i: 64, j: 128) : !x
      %next = ktir.compute identity(%e[i, j]) -> [i, j] for (i: 64, j: 128) : !x
      ktir.yield %next
    }
    return
  }
}

// -----

!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>

// Leaves alone: the copy without which the sub would overwrite row 0 while it still needs it.
// CHECK-LABEL: ktir.case = "carried_and_read_elsewhere"
// CHECK: ktir.compute sub
// CHECK-NEXT: ktir.compute identity
module attributes {ktir.case = "carried_and_read_elsewhere", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    %y = ktir.time_loop 4 carrying(%old = %x) {
      %e = ktir.compute sub(%old[i, j], %old[0, j]) -> [i, j] for (i: 64, j: 128) : !x
      %next = ktir.compute identity(%e[i, j]) -> [i, j] for (i: 64, j: 128) : !x
      ktir.yield %next
    }
    return
  }
}

// -----

// Leaves alone: a copy that would spread the 64 rows that a restickify takes at once over 64 KiB.
// CHECK-LABEL: ktir.case = "span_would_be_too_long"
// CHECK: ktir.compute ReStickifyOpHBM
// CHECK: ktir.compute identity
module attributes {ktir.case = "span_would_be_too_long", ktir.stage = "sticks", ktir.target = {span_bytes = 16384}} {
  func.func @main() {
    %x = ktir.empty : tensor<8x64x64xf16, #ktir.sticks<8x1x64x64, [0, 1, 2, 1]>>
    %moved = ktir.compute ReStickifyOpHBM(%x[i, j, k]) -> [i, j, k] for (i: 8, j: 64, k: 64) : tensor<8x64x64xf16, #ktir.sticks<8x1x64x64, [0, 2, 1, 2]>>
    %y = ktir.compute identity(%moved[i, j, k]) -> [i + 8 * j, k] for (i: 8, j: 64, k: 64) : tensor<512x64xf16, #ktir.sticks<1x512x64, [1, 0, 1]>>
    return
  }
}
