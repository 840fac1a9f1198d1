// RUN: ktir-opt %s --split-input-file --verify-diagnostics --mlir-print-local-scope --ktir-assign-sticks=inputs=true | FileCheck %s

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>
!flipped = !torch.vtensor<[128,64],f16>

// CHECK-LABEL: ktir.case = "inputs_laid_out_to_suit"
// CHECK-NOT: ReStickifyOpHBM
// CHECK: ktir.upload %arg1 : tensor<128x64xf16, #ktir.sticks<{{.+}}, [0, 1, 0]>>
// CHECK-NEXT: ktir.compute add
module attributes {ktir.case = "inputs_laid_out_to_suit", ktir.stage = "graph"} {
  func.func @main(%a: !host, %b: !flipped) -> !host {
    %x = ktir.upload %a : !t
    %y = ktir.upload %b : tensor<128x64xf16>
    %sum = ktir.compute add(%x[i, j], %y[j, i]) -> [i, j] for (i: 64, j: 128) plan(lane j) : !t
    %result = ktir.download %sum : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// Leaves alone: a plan that fits, though the search would have chosen j.
// CHECK-LABEL: ktir.case = "plan_is_followed"
// CHECK: ktir.compute exp({{.+}}, [0, 1, 0]>>
module attributes {ktir.case = "plan_is_followed", ktir.stage = "graph"} {
  func.func @main(%a: !host) {
    %x = ktir.upload %a : !t
    %y = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) plan(lane i) : !t
    return
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// Only a matmul can swap its operands.
// CHECK-LABEL: ktir.case = "stale_plan_is_made_again"
// CHECK: ktir.compute exp(
// CHECK-NOT: swap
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

// Either stick suits the exp. Only the last op tells them apart.
// CHECK-LABEL: ktir.case = "search_looks_ahead"
// CHECK-NOT: ReStickifyOpHBM
// CHECK: ktir.compute exp({{.+}}, [0, 1, 0]>>
// CHECK-NEXT: ktir.compute neg
// CHECK-NEXT: ktir.compute abs
module attributes {ktir.case = "search_looks_ahead", ktir.stage = "graph"} {
  func.func @main(%a: !host) {
    %x = ktir.upload %a : !t
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !t
    %n = ktir.compute neg(%e[i, j]) -> [i, j] for (i: 64, j: 128) : !t
    %y = ktir.compute abs(%n[i, j]) -> [i, j] for (i: 64, j: 128) plan(lane i) : !t
    return
  }
}
