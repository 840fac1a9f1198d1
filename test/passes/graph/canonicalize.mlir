// RUN: ktir-opt %s --split-input-file --ktir-canonicalize | FileCheck %s

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "copy_that_changes_nothing"
// CHECK: ktir.upload
// CHECK-NEXT: ktir.compute exp(%0[i, j])
// CHECK-NEXT: ktir.download
module attributes {ktir.case = "copy_that_changes_nothing", ktir.stage = "graph"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !t
    %copy = ktir.compute identity(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !t
    %y = ktir.compute exp(%copy[i, j]) -> [i, j] for (i: 64, j: 128) : !t
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>
!columns = tensor<64x128xf16, #ktir.sticks<1x128x64, [0, 1, 0]>>

// CHECK-LABEL: ktir.case = "restickify_and_its_inverse"
// CHECK: ktir.upload
// CHECK-NEXT: ktir.compute exp(%0[i, j])
// CHECK-NEXT: ktir.download
module attributes {ktir.case = "restickify_and_its_inverse", ktir.stage = "sticks"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !x
    %there = ktir.compute ReStickifyOpHBM(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !columns
    %back = ktir.compute ReStickifyOpHBM(%there[i, j]) -> [i, j] for (i: 64, j: 128) : !x
    %y = ktir.compute exp(%back[i, j]) -> [i, j] for (i: 64, j: 128) : !x
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "unused"
// CHECK: ktir.upload
// CHECK-NEXT: ktir.compute exp(%0[i, j])
// CHECK-NEXT: ktir.download
module attributes {ktir.case = "unused", ktir.stage = "sticks"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !x
    %unused = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !x
    %y = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !x
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>

// Leaves alone: a copy that protects its source.
// CHECK-LABEL: ktir.case = "copy_that_is_overwritten"
// CHECK: ktir.compute identity(
// CHECK-NEXT: ktir.compute identity(
module attributes {ktir.case = "copy_that_is_overwritten", ktir.stage = "sticks"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !x
    %copy = ktir.compute identity(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !x
    %y = ktir.compute identity(%x[0, j]) into %copy[3, j] for (j: 128)
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>

// Leaves alone: a copy that a loop carries.
// CHECK-LABEL: ktir.case = "copy_that_is_carried"
// CHECK: ktir.compute identity
// CHECK-NEXT: ktir.time_loop
module attributes {ktir.case = "copy_that_is_carried", ktir.stage = "sticks"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !x
    %copy = ktir.compute identity(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !x
    %y = ktir.time_loop 2 carrying(%sum = %copy) {
      %next = ktir.compute add(%sum[i, j], %x[i, j]) -> [i, j] for (i: 64, j: 128) : !x
      ktir.yield %next
    }
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,64],f16>

// Leaves alone: a copy that moves elements.
// CHECK-LABEL: ktir.case = "transpose"
// CHECK: ktir.compute identity(%0[j, i])
module attributes {ktir.case = "transpose", ktir.stage = "graph"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : tensor<64x64xf16>
    %y = ktir.compute identity(%x[j, i]) -> [i, j] for (i: 64, j: 64) : tensor<64x64xf16>
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "unused_op_in_a_loop"
// CHECK: ktir.upload
// CHECK-NOT: ktir.compute
// CHECK: ktir.download
module attributes {ktir.case = "unused_op_in_a_loop", ktir.stage = "sticks"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !x
    ktir.time_loop 2 {
      %unused = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !x
      ktir.yield
    }
    %result = ktir.download %x : !host
    return %result : !host
  }
}
