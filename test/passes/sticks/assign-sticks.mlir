// RUN: ktir-opt %s --split-input-file --verify-diagnostics --mlir-print-local-scope --ktir-assign-sticks | FileCheck %s

// A reduction along the stick masks its tail, and leaves one value in each stick.
// CHECK-LABEL: ktir.case = "ragged_rows"
// CHECK-SAME: ktir.stage = "sticks"
// CHECK: %[[X:.+]] = ktir.upload {{.+}} #ktir.sticks<4x100x64, [1, 0, 1]>
// CHECK: ktir.compute max(%[[X]][i, j]) {{.+}} mask -inf
// CHECK: #ktir.sticks<1x100x64, [-1, 0, -1]>
module attributes {ktir.case = "ragged_rows", ktir.stage = "graph"} {
  func.func @main(%a: !torch.vtensor<[100,200],f16>) {
    %x = ktir.upload %a : tensor<100x200xf16>
    %max = ktir.compute max(%x[i, j]) -> [i] for (i: 100, reduce j: 200) : tensor<100xf16>
    return
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>
!flipped = !torch.vtensor<[128,64],f16>

// CHECK-LABEL: ktir.case = "layouts_meet"
// CHECK: %[[MOVED:.+]] = ktir.compute ReStickifyOpHBM
// CHECK: ktir.compute add({{.*}}%[[MOVED]]
// CHECK-NOT: ReStickifyOpHBM
module attributes {ktir.case = "layouts_meet", ktir.stage = "graph"} {
  func.func @main(%a: !host, %b: !flipped) -> !host {
    %x = ktir.upload %a : !t
    %y = ktir.upload %b : tensor<128x64xf16>
    %sum = ktir.compute add(%x[i, j], %y[j, i]) -> [i, j] for (i: 64, j: 128) : !t
    %result = ktir.download %sum : !host
    return %result : !host
  }
}

// -----

// Both operands' K tails must be zero: an upload fills its own, and a where3 clears the other.
// CHECK-LABEL: ktir.case = "ragged_k"
// CHECK: %[[W:.+]] = ktir.upload %arg1 resident fill 0.0 {{.+}} #ktir.sticks<1x128x64,
// CHECK: %[[X:.+]] = ktir.compute where3({{.+}} for (i: 8, j: 128)
// CHECK: padding(1 = 0.0)
// CHECK: ktir.compute batchmatmul(%[[X]][i, k], %[[W]][k, j])
module attributes {ktir.case = "ragged_k", ktir.stage = "graph"} {
  func.func @main(%a: !torch.vtensor<[8,70],f16>, %b: !torch.vtensor<[70,64],f16>) {
    %x = ktir.upload %a : tensor<8x70xf16>
    %w = ktir.upload %b resident : tensor<70x64xf16>
    %log = ktir.compute log(%x[i, j]) -> [i, j] for (i: 8, j: 70) : tensor<8x70xf16>
    %y = ktir.compute batchmatmul(%log[m, k], %w[k, n]) -> [m, n] for (m: 8, n: 64, reduce k: 70) : tensor<8x64xf16>
    return
  }
}

// -----

// There is no other dim to stick on, so the tensor goes to one element a stick.
// CHECK-LABEL: ktir.case = "view_inside_only_stick"
// CHECK: ktir.compute ReStickifyOpHBM({{.+}} #ktir.sticks<1x128x64, [-1, 0, -1]>
// CHECK: ktir.compute neg
module attributes {ktir.case = "view_inside_only_stick", ktir.stage = "graph"} {
  func.func @main(%a: !torch.vtensor<[128],f16>) {
    %x = ktir.upload %a : tensor<128xf16>
    %y = ktir.compute neg(%x[i + 7]) -> [i] for (i: 50) : tensor<50xf16>
    return
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "widening_staggers"
// CHECK: ktir.compute dl16tofp32({{.+}} #ktir.sticks<4x64x32, [1, 0, 1], staggered>
module attributes {ktir.case = "widening_staggers", ktir.stage = "graph"} {
  func.func @main(%a: !host) {
    %x = ktir.upload %a : !t
    %y = ktir.compute dl16tofp32(%x[i, j]) -> [i, j] for (i: 64, j: 128) : tensor<64x128xf32>
    return
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// CHECK-LABEL: ktir.case = "unused_upload"
// CHECK-NOT: ktir.upload
module attributes {ktir.case = "unused_upload", ktir.stage = "graph"} {
  func.func @main(%a: !host) {
    %x = ktir.upload %a : !t
    return
  }
}
