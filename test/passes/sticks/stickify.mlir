// RUN: ktir-opt %s --split-input-file --ktir-stickify --mlir-print-local-scope | FileCheck %s

// The group. Each of its passes has a file of its own, and is needed by a case here.

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "phases_are_sorted_and_ops_ordered"
// CHECK-SAME: ktir.stage = "sticks"
// CHECK: ktir.upload
// CHECK-NEXT: ktir.upload
// CHECK: ktir.compute neg(
// CHECK-NEXT: ktir.compute exp(
// CHECK-NEXT: ktir.compute add(
// CHECK-NEXT: ktir.download
// CHECK-NEXT: ktir.download
module attributes {ktir.case = "phases_are_sorted_and_ops_ordered", ktir.searched, ktir.stage = "graph"} {
  func.func @main(%a: !host, %b: !host) -> (!host, !host) {
    %x = ktir.upload %a : !t
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !t
    %n = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 128) : !t
    %first = ktir.download %n : !host
    %y = ktir.upload %b : !t
    %sum = ktir.compute add(%e[i, j], %y[i, j]) -> [i, j] for (i: 64, j: 128) : !t
    %second = ktir.download %sum : !host
    return %first, %second : !host, !host
  }
}

// -----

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

// CHECK-LABEL: ktir.case = "rigid_dims_are_tucked"
// CHECK: ktir.upload {{.+}} #ktir.sticks<64x64x64, [0, 1, 1]>
// CHECK-NEXT: ktir.compute neg({{.+}} #ktir.sticks<64x64x64, [1, 0, 1]>
module attributes {ktir.case = "rigid_dims_are_tucked", ktir.searched, ktir.stage = "graph", ktir.target = {span_bytes = 65536}} {
  func.func @main(%a: !torch.vtensor<[64,4096],f16>) {
    %x = ktir.upload %a : tensor<64x4096xf16>
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 4096) plan(lane j) : tensor<64x4096xf16>
    %z = ktir.compute abs(%y[i, j]) -> [i, j] for (i: 64, j: 4096) plan(lane i) : tensor<64x4096xf16>
    return
  }
}

// -----

// CHECK-LABEL: ktir.case = "gaps_are_closed"
// CHECK: ktir.compute ReStickifyOpHBM
// CHECK: %[[CROPPED:.+]] = ktir.compute identity
// CHECK: ktir.compute conv2d(%[[CROPPED]]
module attributes {ktir.case = "gaps_are_closed", ktir.searched, ktir.stage = "graph"} {
  func.func @main(%a: !torch.vtensor<[64,8,56],f16>, %b: !torch.vtensor<[3,3,64,64],f16>) {
    %x = ktir.upload %a : tensor<64x8x56xf16>
    %w = ktir.upload %b resident : tensor<3x3x64x64xf16>
    %e = ktir.compute exp(%x[c, h, w]) -> [c, h, w] for (c: 64, h: 8, w: 56) plan(lane w) : tensor<64x8x56xf16>
    %y = ktir.compute conv2d(%e[c, h + r, w + s], %w[r, s, c, n]) -> [h, w, n]
        for (h: 6, w: 54, n: 64, reduce c: 64, reduce r: 3, reduce s: 3) : tensor<6x54x64xf16>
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
