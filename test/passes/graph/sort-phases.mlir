// RUN: ktir-opt %s --split-input-file --ktir-sort-phases | FileCheck %s
// RUN: ktir-opt %s --split-input-file --ktir-sort-phases --ktir-sort-phases | FileCheck %s

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "independent_work_shares_a_phase"
// CHECK: ktir.upload %arg0
// CHECK-NEXT: ktir.upload %arg1
// CHECK-NEXT: ktir.compute exp
// CHECK-NEXT: ktir.compute neg
// CHECK-NEXT: ktir.download
// CHECK-NEXT: ktir.download
module attributes {ktir.case = "independent_work_shares_a_phase", ktir.stage = "graph"} {
  func.func @main(%a: !host, %b: !host) -> (!host, !host) {
    %x = ktir.upload %a : !t
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !t
    %first = ktir.download %e : !host
    %y = ktir.upload %b : !t
    %n = ktir.compute neg(%y[i, j]) -> [i, j] for (i: 64, j: 128) : !t
    %second = ktir.download %n : !host
    return %first, %second : !host, !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "write_backs_come_last"
// CHECK: ktir.compute exp
// CHECK-NEXT: ktir.compute neg
// CHECK-NEXT: ktir.download
// CHECK-NEXT: ktir.write_back
module attributes {ktir.case = "write_backs_come_last", ktir.stage = "graph"} {
  func.func @main(%a: !host {ktir.kind = "buffer"}) -> !host {
    %x = ktir.upload %a resident : !t
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !t
    ktir.write_back %e to %a
    %n = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !t
    %result = ktir.download %n : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// Leaves alone: work that reads, even from inside a loop, what has been through the host.
// CHECK-LABEL: ktir.case = "loop_waits_for_the_host"
// CHECK: ktir.compute exp
// CHECK-NEXT: ktir.download
// CHECK-NEXT: ktir.upload
// CHECK-NEXT: ktir.time_loop
// CHECK: ktir.download
module attributes {ktir.case = "loop_waits_for_the_host", ktir.stage = "graph"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !t
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !t
    %down = ktir.download %e : !host
    %up = ktir.upload %down : !t
    %y = ktir.time_loop 2 carrying(%so_far = %x) {
      %next = ktir.compute add(%so_far[i, j], %up[i, j]) -> [i, j] for (i: 64, j: 128) : !t
      ktir.yield %next
    }
    %result = ktir.download %y : !host
    return %result : !host
  }
}
