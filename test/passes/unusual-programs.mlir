// RUN: ktir-opt %s --split-input-file --compile-to=loops | FileCheck %s
// RUN: ktir-opt %s --split-input-file --ktir-canonicalize --compile-to=loops -o %t

// Valid programs that no model gives, but a person may write.

// CHECK-LABEL: ktir.case = "empty"
// CHECK-NOT: ktir.launch
module attributes {ktir.case = "empty", ktir.stage = "graph"} {
  func.func @main() {
    return
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "no_device_work"
// CHECK: ktir.copy_in
// CHECK-NEXT: ktir.copy_out
module attributes {ktir.case = "no_device_work", ktir.stage = "graph"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !t
    %result = ktir.download %x : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>

// CHECK-LABEL: ktir.case = "argument_is_returned"
// CHECK: return %arg0
module attributes {ktir.case = "argument_is_returned", ktir.stage = "graph"} {
  func.func @main(%a: !host) -> !host {
    return %a : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "unused_values"
// CHECK: ktir.launch
module attributes {ktir.case = "unused_values", ktir.stage = "graph"} {
  func.func @main(%a: !host) {
    %x = ktir.upload %a : !t
    %spare = ktir.empty : !t
    %unused = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !t
    %down = ktir.download %x : !host
    return
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "one_trip"
// CHECK: ktir.launch
// CHECK: ktir.copy_out
module attributes {ktir.case = "one_trip", ktir.stage = "graph"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !t
    %y = ktir.time_loop 1 carrying(%old = %x) {
      %next = ktir.compute neg(%old[i, j]) -> [i, j] for (i: 64, j: 128) : !t
      ktir.yield %next
    }
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "unused_loop"
// CHECK: scf.for
// CHECK: ktir.copy_out
module attributes {ktir.case = "unused_loop", ktir.stage = "graph"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !t
    %y = ktir.time_loop 2 carrying(%old = %x) {
      %next = ktir.compute neg(%old[i, j]) -> [i, j] for (i: 64, j: 128) : !t
      ktir.yield %next
    }
    %result = ktir.download %x : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "carried_value_is_unchanged"
// CHECK: ktir.copy_out
module attributes {ktir.case = "carried_value_is_unchanged", ktir.stage = "graph"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !t
    %y = ktir.time_loop 2 carrying(%old = %x) {
      %next = ktir.compute neg(%old[i, j]) -> [i, j] for (i: 64, j: 128) : !t
      ktir.yield %old
    }
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "carried_value_is_never_read"
// CHECK: ktir.copy_out
module attributes {ktir.case = "carried_value_is_never_read", ktir.stage = "graph"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !t
    %y = ktir.time_loop 2 carrying(%old = %x) {
      %next = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !t
      ktir.yield %next
    }
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "yields_a_value_from_outside"
// CHECK: ktir.copy_out
module attributes {ktir.case = "yields_a_value_from_outside", ktir.stage = "graph"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !t
    %y = ktir.time_loop 2 carrying(%old = %x) {
      %next = ktir.compute neg(%old[i, j]) -> [i, j] for (i: 64, j: 128) : !t
      ktir.yield %x
    }
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "one_value_is_carried_twice"
// CHECK: ktir.copy_out
module attributes {ktir.case = "one_value_is_carried_twice", ktir.stage = "graph"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !t
    %y, %z = ktir.time_loop 2 carrying(%p = %x, %q = %x) {
      %next = ktir.compute add(%p[i, j], %q[i, j]) -> [i, j] for (i: 64, j: 128) : !t
      ktir.yield %next, %next
    }
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "loop_carries_nothing"
// CHECK: ktir.copy_out
module attributes {ktir.case = "loop_carries_nothing", ktir.stage = "graph"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !t
    %y, %z = ktir.time_loop 2 {
      %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !t
      ktir.yield %e, %x
    }
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "loop_gives_nothing"
// CHECK: ktir.copy_out
module attributes {ktir.case = "loop_gives_nothing", ktir.stage = "graph"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !t
    ktir.time_loop 2 {
      %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !t
      ktir.yield
    }
    %result = ktir.download %x : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "downloaded_twice"
// CHECK: ktir.copy_out
// CHECK: ktir.copy_out
module attributes {ktir.case = "downloaded_twice", ktir.stage = "graph"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !t
    %y = ktir.time_loop 2 carrying(%old = %x) {
      %next = ktir.compute neg(%old[i, j]) -> [i, j] for (i: 64, j: 128) : !t
      ktir.yield %next
    }
    %first = ktir.download %y : !host
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "empty_is_downloaded"
// CHECK: ktir.copy_out
module attributes {ktir.case = "empty_is_downloaded", ktir.stage = "graph"} {
  func.func @main() -> !host {
    %y = ktir.empty : !t
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "unsorted_at_sticks"
// CHECK: ktir.launch
// CHECK: ktir.copy_out
module attributes {ktir.case = "unsorted_at_sticks", ktir.stage = "sticks"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !x
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !x
    %w = ktir.upload %a : !x
    %y = ktir.compute add(%e[i, j], %w[i, j]) -> [i, j] for (i: 64, j: 128) : !x
    %result = ktir.download %y : !host
    return %result : !host
  }
}
