// RUN: ktir-opt %s --split-input-file --ktir-stickify-jointly --mlir-print-local-scope | FileCheck %s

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
module attributes {ktir.case = "phases_are_sorted_and_ops_ordered", ktir.stage = "graph"} {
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

// CHECK-LABEL: ktir.case = "rigid_dims_are_tucked"
// CHECK: ktir.upload {{.+}} #ktir.sticks<64x64x64, [0, 1, 1]>
// CHECK-NEXT: ktir.compute neg({{.+}} #ktir.sticks<64x64x64, [1, 0, 1]>
module attributes {ktir.case = "rigid_dims_are_tucked", ktir.stage = "graph", ktir.target = {span_bytes = 65536}} {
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
module attributes {ktir.case = "gaps_are_closed", ktir.stage = "graph"} {
  func.func @main(%a: !torch.vtensor<[64,8,56],f16>, %b: !torch.vtensor<[3,3,64,64],f16>) {
    %x = ktir.upload %a : tensor<64x8x56xf16>
    %w = ktir.upload %b resident : tensor<3x3x64x64xf16>
    %e = ktir.compute exp(%x[c, h, w]) -> [c, h, w] for (c: 64, h: 8, w: 56) plan(lane w) : tensor<64x8x56xf16>
    %y = ktir.compute conv2d(%e[c, h + r, w + s], %w[r, s, c, n]) -> [h, w, n]
        for (h: 6, w: 54, n: 64, reduce c: 64, reduce r: 3, reduce s: 3) : tensor<6x54x64xf16>
    return
  }
}
