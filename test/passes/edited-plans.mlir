// RUN: ktir-opt %s --verify-diagnostics --ktir-stickify-jointly --compile-to=scratchpad -o %t
// RUN: FileCheck %s < %t

// With the plan put back, the result is the same.
// RUN: sed 's/4096) : !t/4096) plan(lane j) : !t/' %s | ktir-opt --ktir-stickify-jointly --compile-to=scratchpad | diff - %t

!host = !torch.vtensor<[16384,4096],f16>
!t = tensor<16384x4096xf16>

// The exp has lost its plan. The softmax still shares one time loop, and stays in LX.
// CHECK-LABEL: ktir.case = "one_plan_is_missing"
// CHECK: ktir.time_loop
// CHECK-NOT: {{ktir.time_loop|ktir.kernel|ReStickify}}
// CHECK: ktir.compute max(
// CHECK: in lx
// CHECK-NEXT: ktir.compute sub(
// CHECK: in lx
// CHECK-NEXT: ktir.compute exp(
// CHECK: in lx
// CHECK-NEXT: ktir.compute sum(
// CHECK: in lx
// CHECK-NEXT: ktir.compute realdiv(
module attributes {ktir.case = "one_plan_is_missing", ktir.stage = "graph"} {
  func.func @main(%a: !host) -> !host {
    %x = ktir.upload %a : !t
    %max = ktir.compute max(%x[i, j]) -> [i] for (i: 16384, reduce j: 4096) plan(lane j) : tensor<16384xf16>
    %less = ktir.compute sub(%x[i, j], %max[i]) -> [i, j] for (i: 16384, j: 4096) plan(lane j) : !t
    %e = ktir.compute exp(%less[i, j]) -> [i, j] for (i: 16384, j: 4096) : !t
    %sum = ktir.compute sum(%e[i, j]) -> [i] for (i: 16384, reduce j: 4096) plan(lane j) : tensor<16384xf16>
    %y = ktir.compute realdiv(%e[i, j], %sum[i]) -> [i, j] for (i: 16384, j: 4096) plan(lane j) : !t
    %result = ktir.download %y : !host
    return %result : !host
  }
}
