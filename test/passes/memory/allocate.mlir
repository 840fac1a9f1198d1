// RUN: ktir-opt %s --split-input-file --verify-diagnostics --ktir-allocate | FileCheck %s

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>
!host = !torch.vtensor<[64,256],f16>

// CHECK-LABEL: ktir.case = "pool_is_reused"
// CHECK-SAME: ktir.stage = "scratchpad"
// CHECK: ktir.upload {{.+}} in ddr<0>
// CHECK: ktir.compute exp({{.+}} in ddr<32768>
// CHECK: ktir.compute neg({{.+}} in ddr<0>
// CHECK: ktir.compute abs({{.+}} in ddr<32768>
module attributes {ktir.case = "pool_is_reused", ktir.stage = "spmd"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !x
    %e = ktir.kernel {
      %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
      ktir.yield %e
    }
    %n = ktir.kernel {
      %n = ktir.compute neg(%e[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
      ktir.yield %n
    }
    %y = ktir.kernel {
      %y = ktir.compute abs(%n[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
      ktir.yield %y
    }
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>
!host = !torch.vtensor<[64,256],f16>

// CHECK-LABEL: ktir.case = "resident_keeps_its_bytes"
// CHECK: ktir.upload {{.+}} in ddr<0>
// CHECK: ktir.compute exp({{.+}} in ddr<32768>
// CHECK: ktir.compute neg({{.+}} in ddr<65536>
// CHECK: ktir.compute abs({{.+}} in ddr<32768>
module attributes {ktir.case = "resident_keeps_its_bytes", ktir.stage = "spmd"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a resident : !x
    %e = ktir.kernel {
      %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
      ktir.yield %e
    }
    %n = ktir.kernel {
      %n = ktir.compute neg(%e[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
      ktir.yield %n
    }
    %y = ktir.kernel {
      %y = ktir.compute abs(%n[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) : !x
      ktir.yield %y
    }
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>
!host = !torch.vtensor<[64,256],f16>

// CHECK-LABEL: ktir.case = "loop_keeps_all_alive"
// CHECK: ktir.upload {{.+}} in ddr<0>
// CHECK: ktir.compute exp({{.+}} in ddr<32768>
// CHECK: ktir.compute neg({{.+}} in ddr<65536>
// CHECK: ktir.compute abs({{.+}} in ddr<98304>
module attributes {ktir.case = "loop_keeps_all_alive", ktir.stage = "spmd"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !x
    %y = ktir.kernel {
      %y = ktir.time_loop 2 {
        %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) trips(i / 2) : !x
        %n = ktir.compute neg(%e[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) trips(i / 2) : !x
        %y = ktir.compute abs(%n[i, j]) -> [i, j] for (i: 64, j: 256) cores(i / 4) trips(i / 2) : !x
        ktir.yield %y
      }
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

// Each value of the sum has the same bytes.
// CHECK-LABEL: ktir.case = "nest_carries_a_sum"
// CHECK: identity({{.+}} in ddr<98304>
// CHECK: exp({{.+}} in ddr<114688>
// CHECK: add({{.+}} in ddr<98304>
// CHECK: neg({{.+}} in ddr<0>
module attributes {ktir.case = "nest_carries_a_sum", ktir.stage = "spmd"} {
  func.func @main(%a: !torch.vtensor<[384,128],f16> {ktir.name = "x"}) -> !host {
    %x = ktir.upload %a : !tall
    %y = ktir.kernel {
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
      ktir.yield %y
    }
    %result = ktir.download %y : !host
    return %result : !host
  }
}
