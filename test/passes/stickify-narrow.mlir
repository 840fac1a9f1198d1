// RUN: ktir-opt %s --split-input-file --verify-diagnostics --ktir-stickify | FileCheck %s

#same = affine_map<(m, k) -> (m, k)>
#left = affine_map<(m, n, k) -> (m, k)>
#right = affine_map<(m, n, k) -> (n, k)>
#product = affine_map<(m, n, k) -> (m, n)>

// The weight is uploaded as the matmul wants it. The rows get zeros after K, then are quantised.
// CHECK-LABEL: ktir.case = "ragged_int4"
// CHECK: %[[W:.+]] = "ktir.upload"{{.+}}fill = 0.0{{.+}}xi4, #ktir.layout<{device_size = [2, 64, 64, 4], dims = [0, 1, 0, 1], padding
// CHECK: %[[ZEROED:.+]] = "ktir.compute"{{.+}} opfunc = "where3"
// CHECK: %[[Q:.+]] = "ktir.compute"(%[[ZEROED]]) {{.+}} opfunc = "csqint4"
// CHECK-SAME: xi4, #ktir.layout<{device_size = [2, 3, 8, 2, 16], dims = [1, 0, 1, 0, 1], padding
// CHECK-NEXT: "ktir.compute"(%[[Q]], %[[W]]) {{.+}} opfunc = "batchmatmulint4"
// CHECK-SAME: -> tensor<5x70x!ktir.dl16, #ktir.layout<{device_size = [2, 6, 64], dims = [1, 0, 1]}>>
module attributes {ktir.case = "ragged_int4", ktir.stage = "graph"} {
  func.func @main(%a: !torch.vtensor<[5,200],f16>, %b: !torch.vtensor<[70,200],si8>) -> !torch.vtensor<[5,70],f32> {
    %x = "ktir.upload"(%a) : (!torch.vtensor<[5,200],f16>) -> tensor<5x200xf16>
    %w = "ktir.upload"(%b) : (!torch.vtensor<[70,200],si8>) -> tensor<70x200xi4>
    %q = "ktir.compute"(%x) {
      opfunc = "csqint4", sizes = [5, 200], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      constants = {scaleact = 1.0, shiftact = 0.0}
    } : (tensor<5x200xf16>) -> tensor<5x200xi4>
    %y = "ktir.compute"(%q, %w) {
      opfunc = "batchmatmulint4", sizes = [5, 70, 200], maps = [#left, #right, #product], reduced = [2],
      operandSegmentSizes = array<i32: 2, 0, 0>
    } : (tensor<5x200xi4>, tensor<70x200xi4>) -> tensor<5x70x!ktir.dl16>
    %result = "ktir.download"(%y) : (tensor<5x70x!ktir.dl16>) -> !torch.vtensor<[5,70],f32>
    return %result : !torch.vtensor<[5,70],f32>
  }
}

// -----

#same = affine_map<(m, k) -> (m, k)>
#left = affine_map<(m, n, k) -> (m, k)>
#right = affine_map<(m, n, k) -> (n, k)>
#product = affine_map<(m, n, k) -> (m, n)>

// expected-error @below {{batchmatmulfp8 needs f8E4M3FN in a stick that no op can give it}}
module attributes {ktir.case = "quantised_for_the_other_input", ktir.stage = "graph"} {
  func.func @main(%a: !torch.vtensor<[64,128],f16>) {
    %x = "ktir.upload"(%a) : (!torch.vtensor<[64,128],f16>) -> tensor<64x128xf16>
    %q = "ktir.compute"(%x) {
      opfunc = "qfp8ch", sizes = [64, 128], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (tensor<64x128xf16>) -> tensor<64x128xf8E4M3FN>
    %y = "ktir.compute"(%q, %q) {
      opfunc = "batchmatmulfp8", sizes = [64, 64, 128], maps = [#left, #right, #product], reduced = [2],
      operandSegmentSizes = array<i32: 2, 0, 0>
    } : (tensor<64x128xf8E4M3FN>, tensor<64x128xf8E4M3FN>) -> tensor<64x64x!ktir.dl16>
    return
  }
}
