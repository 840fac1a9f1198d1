// RUN: ktir-opt %s --split-input-file --ktir-form-kernels | FileCheck %s

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>
!host = !torch.vtensor<[64,256],f16>

// CHECK-LABEL: ktir.case = "lx_joins_ops"
// CHECK: ktir.kernel {
// CHECK-NEXT: ktir.compute exp
// CHECK-NEXT: %[[N:.+]] = ktir.compute neg
// CHECK-NEXT: ktir.yield %[[N]]
// CHECK: ktir.kernel {
// CHECK-NEXT: ktir.compute abs
module attributes {ktir.case = "lx_joins_ops", ktir.stage = "spmd"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !x
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) in lx<0> : !x
    %n = ktir.compute neg(%e[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
    %y = ktir.compute abs(%n[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>
!host = !torch.vtensor<[64,256],f16>

// CHECK-LABEL: ktir.case = "loop_joins_ops"
// CHECK: ktir.kernel {
// CHECK-NEXT: ktir.compute exp
// CHECK: ktir.kernel {
// CHECK-NEXT: ktir.time_loop 2 {
// CHECK-NEXT: ktir.compute neg
// CHECK-NEXT: ktir.compute abs
module attributes {ktir.case = "loop_joins_ops", ktir.stage = "spmd"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !x
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
    %y = ktir.time_loop 2 {
      %n = ktir.compute neg(%e[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) trips(i / 2) : !x
      %y = ktir.compute abs(%n[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) trips(i / 2) : !x
      ktir.yield %y
    }
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>
!tall = tensor<384x128xf16, #ktir.sticks<2x384x64, [1, 0, 1]>>

// The sum stays in LX from its first value to its last reader.
// CHECK-LABEL: ktir.case = "nest_carries_a_sum"
// CHECK: ktir.kernel {
// CHECK-NEXT: ktir.compute identity
// CHECK-NEXT: ktir.time_loop 2 carrying(
// CHECK-NEXT: ktir.time_loop 3 carrying(
// CHECK-NOT: ktir.kernel
// CHECK: ktir.compute neg
// CHECK-NEXT: ktir.yield
module attributes {ktir.case = "nest_carries_a_sum", ktir.stage = "spmd"} {
  func.func @main(%a: !torch.vtensor<[384,128],f16> {ktir.name = "x"}) -> !host {
    %x = ktir.upload %a : !tall
    %first = ktir.compute identity(%x[i, j]) -> [i, j] for (i: 64, j: 128) cores(i / 4) in lx<0> : !x
    %outer = ktir.time_loop 2 carrying(%p = %first) {
      %inner = ktir.time_loop 3 carrying(%q = %p) {
        %e = ktir.compute exp(%x[i + 192 * t0 + 64 * t1, j]) -> [i, j] for (i: 64, j: 128) cores(i / 4) in lx<4096> : !x
        %next = ktir.compute add(%q[i, j], %e[i, j]) -> [i, j] for (i: 64, j: 128) cores(i / 4) in lx<0> : !x
        ktir.yield %next
      }
      ktir.yield %inner
    }
    %y = ktir.compute neg(%outer[i, j]) -> [i, j] for (i: 64, j: 128) cores(i / 4) : !x
    %result = ktir.download %y : !host
    return %result : !host
  }
}
