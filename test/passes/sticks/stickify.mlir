// RUN: ktir-opt %s --split-input-file --ktir-stickify --mlir-print-local-scope | FileCheck %s

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "carried_is_isolated_and_invariant_hoisted"
// CHECK-DAG: %[[FIRST:.+]] = ktir.compute identity(%0[i, j])
// CHECK-DAG: %[[E:.+]] = ktir.compute exp
// CHECK: ktir.time_loop 4 carrying(%arg1 = %[[FIRST]])
// CHECK-NEXT: %[[NEXT:.+]] = ktir.compute add(%arg1[i, j], %[[E]][i, j])
// CHECK-NEXT: ktir.yield %[[NEXT]]
module attributes {ktir.case = "carried_is_isolated_and_invariant_hoisted", ktir.stage = "graph"} {
  func.func @main(%a: !host) {
    %x = ktir.upload %a : !t
    %y = ktir.time_loop 4 carrying(%sum = %x) {
      %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !t
      %next = ktir.compute add(%sum[i, j], %e[i, j]) -> [i, j] for (i: 64, j: 128) : !t
      ktir.yield %next
    }
    return
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "copy_is_absorbed_and_weight_protected"
// CHECK: %[[COPY:.+]] = ktir.compute identity(%0[i, j]) -> [i, j]
// CHECK-NEXT: ktir.compute exp(%0[i, j]) into %[[COPY]][i + 32, j]
module attributes {ktir.case = "copy_is_absorbed_and_weight_protected", ktir.stage = "graph"} {
  func.func @main(%a: !host {ktir.kind = "weight"}) {
    %w = ktir.upload %a resident : !t
    %e = ktir.compute exp(%w[i, j]) -> [i, j] for (i: 32, j: 128) : tensor<32x128xf16>
    %y = ktir.compute identity(%e[i, j]) into %w[i + 32, j] for (i: 32, j: 128)
    return
  }
}

// -----

// CHECK-LABEL: ktir.case = "batch_goes_first"
// CHECK: ktir.upload %arg1 {{.+}} #ktir.sticks<32x1x128x64, [0, 2, 1, 2]>
module attributes {ktir.case = "batch_goes_first", ktir.stage = "graph"} {
  func.func @main(%a: !torch.vtensor<[32,8,128],f16>, %b: !torch.vtensor<[32,128,64],f16>) {
    %x = ktir.upload %a : tensor<32x8x128xf16>
    %w = ktir.upload %b resident : tensor<32x128x64xf16>
    %y = ktir.compute batchmatmul(%x[b, m, k], %w[b, k, n]) -> [b, m, n] for (b: 32, m: 8, n: 64, reduce k: 128) : tensor<32x8x64xf16>
    return
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "indices_are_packed"
// CHECK: ktir.upload %arg1 {{.+}} #ktir.sticks<2x32, [0, 0]>
module attributes {ktir.case = "indices_are_packed", ktir.stage = "graph"} {
  func.func @main(%a: !host, %b: !torch.vtensor<[64],si64>) {
    %table = ktir.upload %a resident : !t
    %ids = ktir.upload %b limit 64 : tensor<64xi32>
    %y = ktir.compute identity(%table[%ids[i], j]) -> [i, j] for (i: 64, j: 128) : !t
    return
  }
}

// -----

// CHECK-LABEL: ktir.case = "long_row_is_peeled"
// CHECK: reduce i: 49152
// CHECK: reduce i: 1105
// CHECK: ktir.compute maximum
module attributes {ktir.case = "long_row_is_peeled", ktir.stage = "graph"} {
  func.func @main(%a: !torch.vtensor<[50257],f16>) {
    %x = ktir.upload %a : tensor<50257xf16>
    %y = ktir.compute max(%x[i]) -> [] for (reduce i: 50257) : tensor<f16>
    return
  }
}
