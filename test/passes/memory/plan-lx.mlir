// RUN: ktir-opt %s --split-input-file --ktir-plan-lx | FileCheck %s

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>
!host = !torch.vtensor<[64,256],f16>

// CHECK-LABEL: ktir.case = "in_place"
// CHECK: ktir.compute exp({{.+}} in lx<0>
// CHECK: ktir.compute neg({{.+}} in lx<0>
// CHECK-NOT: in lx
module attributes {ktir.case = "in_place", ktir.stage = "spmd"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !x
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
    %n = ktir.compute neg(%e[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
    %y = ktir.compute abs(%n[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>
!host = !torch.vtensor<[64,256],f16>

// CHECK-LABEL: ktir.case = "live_buffers_are_apart"
// CHECK: ktir.compute exp({{.+}} in lx<0>
// CHECK: ktir.compute neg({{.+}} in lx<8192>
module attributes {ktir.case = "live_buffers_are_apart", ktir.stage = "spmd"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !x
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
    %n = ktir.compute neg(%e[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
    %y = ktir.compute add(%e[i, j], %n[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>
!host = !torch.vtensor<[64,256],f16>

// CHECK-LABEL: ktir.case = "input_read_twice_is_staged"
// CHECK: %[[X:.+]] = ktir.upload
// CHECK: %[[COPY:.+]] = ktir.compute identity(%[[X]][i, j]) {{.+}} in lx<0>
// CHECK: ktir.compute mul(%[[COPY]][i, j], %[[COPY]][i, j])
module attributes {ktir.case = "input_read_twice_is_staged", ktir.stage = "spmd"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !x
    %y = ktir.compute mul(%x[i, j], %x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>
!host = !torch.vtensor<[64,256],f16>

// Equal core counts are not enough: each core must get the same slice.
// CHECK-LABEL: ktir.case = "other_cores_read_it"
// CHECK-NOT: in lx
module attributes {ktir.case = "other_cores_read_it", ktir.stage = "spmd"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !x
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
    %y = ktir.compute neg(%e[i, j]) -> [i, j] for (i: 64, j: 256) cores(j / 4) : !x
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>
!host = !torch.vtensor<[64,256],f16>

// CHECK-LABEL: ktir.case = "too_large"
// CHECK-NOT: in lx
module attributes {ktir.case = "too_large", ktir.stage = "spmd", ktir.target = {lx_bytes = 8064}} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !x
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
    %n = ktir.compute neg(%e[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
    %y = ktir.compute abs(%n[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>
!host = !torch.vtensor<[64,256],f16>

// CHECK-LABEL: ktir.case = "switched_off"
// CHECK-NOT: in lx
module attributes {ktir.case = "switched_off", ktir.stage = "spmd", ktir.options = {lx_planning = false}} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !x
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
    %n = ktir.compute neg(%e[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
    %y = ktir.compute abs(%n[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>
!tall = tensor<384x128xf16, #ktir.sticks<2x384x64, [1, 0, 1]>>

// The sum keeps one place through both loops.
// CHECK-LABEL: ktir.case = "nest_carries_a_sum"
// CHECK: identity({{.+}} in lx<0>
// CHECK: ktir.time_loop 3
// CHECK: exp({{.+}} in lx<4096>
// CHECK-NEXT: add({{.+}} in lx<0>
// CHECK: neg({{.+}} cores(i / 4) :
module attributes {ktir.case = "nest_carries_a_sum", ktir.stage = "spmd"} {
  func.func @main(%a: !torch.vtensor<[384,128],f16> {ktir.name = "x"}) -> !host {
    %x = ktir.upload %a : !tall
    %first = ktir.compute identity(%x[i, j]) -> [i, j] for (i: 64, j: 128) cores(i / 4) : !x
    %outer = ktir.time_loop 2 carrying(%p = %first) {
      %inner = ktir.time_loop 3 carrying(%q = %p) {
        %e = ktir.compute exp(%x[i + 192 * t0 + 64 * t1, j]) -> [i, j] for (i: 64, j: 128) cores(i / 4) : !x
        %next = ktir.compute add(%q[i, j], %e[i, j]) -> [i, j] for (i: 64, j: 128) cores(i / 4) : !x
        ktir.yield %next
      }
      ktir.yield %inner
    }
    %y = ktir.compute neg(%outer[i, j]) -> [i, j] for (i: 64, j: 128) cores(i / 4) : !x
    %result = ktir.download %y : !host
    return %result : !host
  }
}
