// RUN: ktir-opt %s --split-input-file --mlir-print-local-scope --ktir-protect-destinations | FileCheck %s

!host = !torch.vtensor<[64,128],f16>
!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>
!row = tensor<1x128xf16, #ktir.sticks<2x1x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "read_later"
// CHECK: %[[COPY:.+]] = ktir.compute identity(%1[i, j]) -> [i, j]
// CHECK-NEXT: ktir.compute identity(%0[i, j]) into %[[COPY]][i + 3, j]
// CHECK-NEXT: ktir.compute add(%1[i, j],
module attributes {ktir.case = "read_later", ktir.stage = "sticks"} {
  func.func @main(%a: !host) {
    %row = ktir.empty : !row
    %x = ktir.upload %a : !x
    %y = ktir.compute identity(%row[i, j]) into %x[i + 3, j] for (i: 1, j: 128)
    %sum = ktir.compute add(%x[i, j], %y[i, j]) -> [i, j] for (i: 64, j: 128) : !x
    return
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>
!row = tensor<1x128xf16, #ktir.sticks<2x1x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "weight"
// CHECK: %[[COPY:.+]] = ktir.compute identity(%1[i, j]) -> [i, j]
// CHECK-NEXT: ktir.compute identity(%0[i, j]) into %[[COPY]][i + 3, j]
module attributes {ktir.case = "weight", ktir.stage = "sticks"} {
  func.func @main(%a: !host {ktir.kind = "weight"}) {
    %row = ktir.empty : !row
    %x = ktir.upload %a resident : !x
    %y = ktir.compute identity(%row[i, j]) into %x[i + 3, j] for (i: 1, j: 128)
    return
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>
!row = tensor<1x128xf16, #ktir.sticks<2x1x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "state_that_stays"
// CHECK: %[[COPY:.+]] = ktir.compute identity(%1[i, j]) -> [i, j]
// CHECK-NEXT: ktir.compute identity(%0[i, j]) into %[[COPY]][i + 3, j]
module attributes {ktir.case = "state_that_stays", ktir.stage = "sticks"} {
  func.func @main(%a: !host {ktir.kind = "buffer"}) {
    %row = ktir.empty : !row
    %x = ktir.upload %a resident : !x
    %y = ktir.compute identity(%row[i, j]) into %x[i + 3, j] for (i: 1, j: 128)
    return
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>
!row = tensor<1x128xf16, #ktir.sticks<2x1x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "next_trip_wants_it"
// CHECK: ktir.time_loop 2
// CHECK-NEXT: %[[COPY:.+]] = ktir.compute identity(%1[i, j]) -> [i, j]
// CHECK-NEXT: ktir.compute identity(%0[i, j]) into %[[COPY]][i + 3, j]
module attributes {ktir.case = "next_trip_wants_it", ktir.stage = "sticks"} {
  func.func @main(%a: !host) {
    %row = ktir.empty : !row
    %x = ktir.upload %a : !x
    ktir.time_loop 2 {
      %y = ktir.compute identity(%row[i, j]) into %x[i + 3, j] for (i: 1, j: 128)
      ktir.yield
    }
    return
  }
}

// -----

!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>
!row = tensor<1x128xf16, #ktir.sticks<2x1x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "empty_is_not_copied"
// CHECK-NOT: -> [i, j]
// CHECK: into %1[i + 3, j]
// CHECK-NEXT: into %2[i + 3, j]
module attributes {ktir.case = "empty_is_not_copied", ktir.stage = "sticks"} {
  func.func @main() {
    %row = ktir.empty : !row
    %x = ktir.empty : !x
    %y = ktir.compute identity(%row[i, j]) into %x[i + 3, j] for (i: 1, j: 128)
    %z = ktir.compute identity(%row[i, j]) into %x[i + 3, j] for (i: 1, j: 128)
    return
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!row = tensor<1x128xf16, #ktir.sticks<2x1x64, [1, 0, 1]>>
!padded = tensor<64x128xf16, #ktir.sticks<2x80x64, [1, 0, 1]>>

// No op reaches the 16 spare rows, so they go.
// CHECK-LABEL: ktir.case = "padding_is_fitted_again"
// CHECK: ktir.upload {{.+}} : tensor<64x128xf16, #ktir.sticks<2x64x64,
// CHECK: %[[COPY:.+]] = ktir.compute identity(%1[i, j]) -> [i, j]
// CHECK-NEXT: ktir.compute identity(%0[i, j]) into %[[COPY]][i + 3, j]
module attributes {ktir.case = "padding_is_fitted_again", ktir.stage = "sticks"} {
  func.func @main(%a: !host {ktir.kind = "weight"}) {
    %row = ktir.empty : !row
    %x = ktir.upload %a resident : !padded
    %y = ktir.compute identity(%row[i, j]) into %x[i + 3, j] for (i: 1, j: 128)
    return
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>
!row = tensor<1x128xf16, #ktir.sticks<2x1x64, [1, 0, 1]>>

// Leaves alone: a destination that nothing wants afterwards.
// CHECK-LABEL: ktir.case = "last_use"
// CHECK-NOT: -> [i, j]
// CHECK: ktir.compute identity(%0[i, j]) into %1[i + 3, j]
module attributes {ktir.case = "last_use", ktir.stage = "sticks"} {
  func.func @main(%a: !host) {
    %row = ktir.empty : !row
    %x = ktir.upload %a : !x
    %y = ktir.compute identity(%row[i, j]) into %x[i + 3, j] for (i: 1, j: 128)
    return
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>
!row = tensor<1x128xf16, #ktir.sticks<2x1x64, [1, 0, 1]>>

// Leaves alone: state that this write replaces.
// CHECK-LABEL: ktir.case = "state_that_is_replaced"
// CHECK-NOT: -> [i, j]
// CHECK: ktir.compute identity(%0[i, j]) into %1[i + 3, j]
module attributes {ktir.case = "state_that_is_replaced", ktir.stage = "sticks"} {
  func.func @main(%a: !host {ktir.kind = "buffer"}) {
    %row = ktir.empty : !row
    %x = ktir.upload %a resident : !x
    %y = ktir.compute identity(%row[i, j]) into %x[i + 3, j] for (i: 1, j: 128)
    ktir.write_back %y to %a
    return
  }
}
