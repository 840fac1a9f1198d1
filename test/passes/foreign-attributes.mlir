// RUN: ktir-opt %s --split-input-file --compile-to=scratchpad | FileCheck %s
// RUN: ktir-opt %s --split-input-file --compile-to=loops | FileCheck %s --check-prefix=LOOPS

// Attributes with another dialect's prefix survive every pass.

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "from_the_graph"
// CHECK-SAME: my.module
// CHECK: my.main
// CHECK: ktir.upload {{.+}} {my.upload}
// CHECK: ktir.time_loop 4 {{.+}} attributes {my.loop}
// CHECK: ktir.compute add({{.+}} {my.add}
// CHECK: ktir.compute sum(
// CHECK: {my.sum}
// CHECK: ktir.download {{.+}} {my.download}
// LOOPS-LABEL: ktir.case = "from_the_graph"
// LOOPS-SAME: my.module
// LOOPS: my.main
// LOOPS: ktir.copy_in {{.+}} {my.upload}
// LOOPS: ktir.launch {{.+}}my.add
// LOOPS: } {my.loop}
// LOOPS: ktir.launch {{.+}}my.sum
// LOOPS: ktir.copy_out {{.+}} {my.download}
module attributes {ktir.case = "from_the_graph", ktir.stage = "graph", my.module} {
  func.func @main(%a: !host) -> !torch.vtensor<[64],f16> attributes {my.main} {
    %x = ktir.upload %a {my.upload} : !t
    %y = ktir.time_loop 4 carrying(%so_far = %x) attributes {my.loop} {
      %next = ktir.compute add(%so_far[i, j], %x[i, j]) -> [i, j] for (i: 64, j: 128) {my.add} : !t
      ktir.yield %next
    }
    %sums = ktir.compute sum(%y[i, j]) -> [i] for (i: 64, reduce j: 128) {my.sum} : tensor<64xf16>
    %result = ktir.download %sums {my.download} : !torch.vtensor<[64],f16>
    return %result : !torch.vtensor<[64],f16>
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "kernels_and_tiling_loops"
// CHECK: ktir.kernel attributes {my.kernel}
// CHECK-NEXT: ktir.time_loop 2 attributes {my.loop}
// LOOPS-LABEL: ktir.case = "kernels_and_tiling_loops"
// LOOPS: ktir.launch {{.+}} {my.kernel}
// LOOPS-NEXT: } {my.loop}
module attributes {ktir.case = "kernels_and_tiling_loops", ktir.stage = "spmd"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !x
    %y = ktir.kernel attributes {my.kernel} {
      %y = ktir.time_loop 2 attributes {my.loop} {
        %y = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) cores(i / 4) trips(i / 2) : !x
        ktir.yield %y
      }
      ktir.yield %y
    }
    %result = ktir.download %y : !host
    return %result : !host
  }
}
