// RUN: ktir-opt %s --split-input-file --verify-diagnostics --ktir-plan | FileCheck %s

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>
!flipped = !torch.vtensor<[128,64],f16>

// The second input can be uploaded with its sticks transposed, so the add is the only step.
// CHECK-LABEL: ktir.case = "inputs_laid_out_to_suit"
// CHECK-SAME: ktir.stage = "graph"
// CHECK: ktir.compute add({{.+}} plan(lane j)
module attributes {ktir.case = "inputs_laid_out_to_suit", ktir.stage = "graph"} {
  func.func @main(%a: !host, %b: !flipped) -> !host {
    %x = ktir.upload %a : !t
    %y = ktir.upload %b : tensor<128x64xf16>
    %sum = ktir.compute add(%x[i, j], %y[j, i]) -> [i, j] for (i: 64, j: 128) : !t
    %result = ktir.download %sum : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// Only a matmul can swap its operands.
// CHECK-LABEL: ktir.case = "stale_plan_is_made_again"
// CHECK: ktir.compute exp({{.+}} plan(lane {{[ij]}}) :
module attributes {ktir.case = "stale_plan_is_made_again", ktir.stage = "graph"} {
  func.func @main(%a: !host) {
    %x = ktir.upload %a : !t
    // expected-warning @below {{the plan of exp does not fit it, and is made again}}
    %y = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) plan(lane j, swap) : !t
    return
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>
!flipped = !torch.vtensor<[128,64],f16>

// Leaves alone: a module that asks for the baseline planner.
// CHECK-LABEL: ktir.case = "baseline_records_nothing"
// CHECK-NOT: plan(
module attributes {ktir.case = "baseline_records_nothing", ktir.stage = "graph", ktir.options = {planner = "baseline"}} {
  func.func @main(%a: !host, %b: !flipped) -> !host {
    %x = ktir.upload %a : !t
    %y = ktir.upload %b : tensor<128x64xf16>
    %sum = ktir.compute add(%x[i, j], %y[j, i]) -> [i, j] for (i: 64, j: 128) : !t
    %result = ktir.download %sum : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// The copies that isolate a carried value need plans too.
// CHECK-LABEL: ktir.case = "phases_and_carried_values_come_first"
// CHECK: ktir.upload
// CHECK-NEXT: ktir.upload
// CHECK-NEXT: ktir.compute exp({{.+}} plan(
// CHECK-NEXT: ktir.compute identity({{.+}} plan(
// CHECK-NEXT: ktir.time_loop
module attributes {ktir.case = "phases_and_carried_values_come_first", ktir.stage = "graph"} {
  func.func @main(%a: !host, %b: !torch.vtensor<[128,64],f16>) {
    %x = ktir.upload %a : !t
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !t
    %w = ktir.upload %b : tensor<128x64xf16>
    %y = ktir.time_loop 4 carrying(%sum = %e) {
      %next = ktir.compute add(%sum[i, j], %w[j, i]) -> [i, j] for (i: 64, j: 128) : !t
      ktir.yield %next
    }
    return
  }
}
