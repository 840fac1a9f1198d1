// RUN: ktir-opt %s --split-input-file --ktir-stickify | FileCheck %s

!x = tensor<100x200xf16>
!host = !torch.vtensor<[100,200],f16>
#same = affine_map<(d0, d1) -> (d0, d1)>
#row = affine_map<(d0, d1) -> (d0)>

// A reduction along the stick masks its tail, and leaves one value in each stick.
// CHECK-LABEL: ktir.case = "ragged_rows"
// CHECK-SAME: ktir.stage = "sticks"
// CHECK: %[[X:.+]] = "ktir.upload"{{.+}} #ktir.layout<{device_size = [4, 100, 64], dims = [1, 0, 1]}>
// CHECK: "ktir.compute"(%[[X]]) {{.+}} mask = 0xFFF0000000000000 : f64
// CHECK-SAME: -> tensor<100xf16, #ktir.layout<{device_size = [1, 100, 64], dims = [-1, 0, -1]}>>
module attributes {ktir.case = "ragged_rows", ktir.stage = "graph"} {
  func.func @main(%a: !host) -> !torch.vtensor<[100],f16> {
    %x = "ktir.upload"(%a) : (!host) -> !x
    %max = "ktir.compute"(%x) {
      opfunc = "max", sizes = [100, 200], maps = [#same, #row], operandSegmentSizes = array<i32: 1, 0, 0>,
      reduced = [1]
    } : (!x) -> tensor<100xf16>
    %result = "ktir.download"(%max) : (tensor<100xf16>) -> !torch.vtensor<[100],f16>
    return %result : !torch.vtensor<[100],f16>
  }
}

// -----

!x = tensor<128x256xf16>
!y = tensor<256x128xf16>
!host = !torch.vtensor<[128,256],f16>
!flipped = !torch.vtensor<[256,128],f16>
#same = affine_map<(d0, d1) -> (d0, d1)>
#flip = affine_map<(d0, d1) -> (d1, d0)>

// CHECK-LABEL: ktir.case = "layouts_meet"
// CHECK: %[[MOVED:.+]] = "ktir.compute"{{.+}} opfunc = "ReStickifyOpHBM"
// CHECK-NEXT: "ktir.compute"({{.*}}%[[MOVED]]{{.*}}) {{.+}} opfunc = "add"
// CHECK-NOT: ReStickifyOpHBM
module attributes {ktir.case = "layouts_meet", ktir.stage = "graph"} {
  func.func @main(%a: !host, %b: !flipped) -> !host {
    %x = "ktir.upload"(%a) : (!host) -> !x
    %y = "ktir.upload"(%b) : (!flipped) -> !y
    %sum = "ktir.compute"(%x, %y) {
      opfunc = "add", sizes = [128, 256], maps = [#same, #flip, #same], operandSegmentSizes = array<i32: 2, 0, 0>
    } : (!x, !y) -> !x
    %result = "ktir.download"(%sum) : (!x) -> !host
    return %result : !host
  }
}

// -----

!a = tensor<8x70xf16>
!b = tensor<70x64xf16>
!c = tensor<8x64xf16>
#same = affine_map<(d0, d1) -> (d0, d1)>
#a = affine_map<(m, n, k) -> (m, k)>
#b = affine_map<(m, n, k) -> (k, n)>
#c = affine_map<(m, n, k) -> (m, n)>

// Both operands' K tails must be zero: an upload fills its own, and a where3 clears the other.
// CHECK-LABEL: ktir.case = "ragged_k"
// CHECK: %[[B:.+]] = "ktir.upload"(%arg1) {fill = 0.000000e+00 : f64, resident}{{.+}}device_size = [1, 128, 64]
// CHECK: %[[A:.+]] = "ktir.compute"{{.+}} opfunc = "where3", sizes = [8, 128]
// CHECK-SAME: padding = {{\[\[}}1, 0.000000e+00]]
// CHECK: "ktir.compute"(%[[A]], %[[B]]) {{.+}} opfunc = "batchmatmul"
module attributes {ktir.case = "ragged_k", ktir.stage = "graph"} {
  func.func @main(%a: !torch.vtensor<[8,70],f16>, %b: !torch.vtensor<[70,64],f16>) -> !torch.vtensor<[8,64],f16> {
    %x = "ktir.upload"(%a) : (!torch.vtensor<[8,70],f16>) -> !a
    %w = "ktir.upload"(%b) {resident} : (!torch.vtensor<[70,64],f16>) -> !b
    %log = "ktir.compute"(%x) {
      opfunc = "log", sizes = [8, 70], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!a) -> !a
    %c = "ktir.compute"(%log, %w) {
      opfunc = "batchmatmul", sizes = [8, 64, 70], maps = [#a, #b, #c], operandSegmentSizes = array<i32: 2, 0, 0>,
      reduced = [2]
    } : (!a, !b) -> !c
    %result = "ktir.download"(%c) : (!c) -> !torch.vtensor<[8,64],f16>
    return %result : !torch.vtensor<[8,64],f16>
  }
}

// -----

// There is no other dim to stick on, so the tensor goes to one element a stick.
// CHECK-LABEL: ktir.case = "view_inside_only_stick"
// CHECK: opfunc = "ReStickifyOpHBM"
// CHECK-SAME: -> tensor<128xf16, #ktir.layout<{device_size = [1, 128, 64], dims = [-1, 0, -1]}>>
// CHECK: opfunc = "neg"
module attributes {ktir.case = "view_inside_only_stick", ktir.stage = "graph"} {
  func.func @main(%a: !torch.vtensor<[128],f16>) -> !torch.vtensor<[50],f16> {
    %x = "ktir.upload"(%a) : (!torch.vtensor<[128],f16>) -> tensor<128xf16>
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [50], maps = [affine_map<(d0) -> (d0 + 7)>, affine_map<(d0) -> (d0)>], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (tensor<128xf16>) -> tensor<50xf16>
    %result = "ktir.download"(%y) : (tensor<50xf16>) -> !torch.vtensor<[50],f16>
    return %result : !torch.vtensor<[50],f16>
  }
}

// -----

!wide = tensor<8x64xf32>
#same = affine_map<(d0, d1) -> (d0, d1)>

// CHECK-LABEL: ktir.case = "widening_staggers"
// CHECK: opfunc = "dl16tofp32"
// CHECK-SAME: -> tensor<8x64xf32, #ktir.layout<{device_size = [2, 8, 32], dims = [1, 0, 1], staggered = true}>>
module attributes {ktir.case = "widening_staggers", ktir.stage = "graph"} {
  func.func @main(%a: !torch.vtensor<[8,64],f16>) -> !torch.vtensor<[8,64],f32> {
    %x = "ktir.upload"(%a) : (!torch.vtensor<[8,64],f16>) -> tensor<8x64xf16>
    %y = "ktir.compute"(%x) {
      opfunc = "dl16tofp32", sizes = [8, 64], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (tensor<8x64xf16>) -> !wide
    %result = "ktir.download"(%y) : (!wide) -> !torch.vtensor<[8,64],f32>
    return %result : !torch.vtensor<[8,64],f32>
  }
}

// -----

!host = !torch.vtensor<[4],f16>

// CHECK-LABEL: ktir.case = "unused_upload"
// CHECK-NOT: ktir.upload
module attributes {ktir.case = "unused_upload", ktir.stage = "graph"} {
  func.func @main(%a: !host) {
    %x = "ktir.upload"(%a) : (!host) -> tensor<4xf16>
    return
  }
}
