// RUN: rm -rf %t
// RUN: ktir-translate --to-superdsc %s -o %t
// RUN: FileCheck %s --check-prefix=BUNDLE < %t/bundle_0/bundle.mlir
// RUN: FileCheck %s --check-prefix=SUM < %t/bundle_0/sdsc_1.json
// RUN: FileCheck %s --check-prefix=MANIFEST < %t/manifest.json
// RUN: ktir-translate --verify-superdsc %t

// Row sums of exp(x), on two cores and in two trips, with exp(x) in LX.

// BUNDLE-LABEL: func.func @sdsc_bundle
// BUNDLE:       %[[X:.+]] = sdscbundle.input_arg_extract value from %arg0
// BUNDLE:       scf.for %[[TRIP:[a-z]+]] = %c0 to %c2 step %c1
// BUNDLE-NEXT:    %[[SHIFT:.+]] = affine.apply affine_map<(d0) -> (d0 * 512)>(%[[TRIP]])
// BUNDLE-NEXT:    %[[TILE:.+]] = arith.addi %[[X]], %[[SHIFT]]
// BUNDLE-NEXT:    %[[CORE0:.+]] = arith.addi %[[TILE]], %c0
// BUNDLE-NEXT:    %[[CORE1:.+]] = arith.addi %[[TILE]], %c256
// BUNDLE-NEXT:    sdscbundle.sdsc_execute (%[[CORE0]], %[[CORE1]]) {sdsc_filename="sdsc_0.json", symbol_ids=[-1, -2]}
// BUNDLE:         {sdsc_filename="sdsc_1.json", symbol_ids=[-3, -4]}
// BUNDLE-NEXT:  }

// SUM:      "N_": {"name_": "n", "mb_": 4, "out_": 128}
// SUM-SAME: "coordinateMasking_": {"out": {{\[\[}}100, 28]]}, "maskingConstId_": 0
// SUM-SAME: "component_": "lx"
// SUM-SAME: "component_": "hbm"
// SUM-SAME: {"[0, 0, 0]": "-3", "[1, 0, 0]": "-4"}
// SUM-SAME: "scale_": [1, -2]
// SUM-SAME: "inputLabeledDs": ["Tensor0-idx0", "Tensor1-idx1"]

// MANIFEST: {"bundle": "bundle_0", "arguments": [0, 2048]}
// MANIFEST: {"op": "copy_in", "value": "x", "address": 0, "size": 2048
// MANIFEST: {"op": "launch", "index": 0}
// MANIFEST: {"op": "copy_out", {{.*}} "address": 2048, "size": 1024

!dense = tensor<8x100xf16, #ktir.layout<{device_size = [2, 8, 64], dims = [1, 0, 1]}>>
!sparse = tensor<8xf16, #ktir.layout<{device_size = [1, 8, 64], dims = [-1, 0, -1]}>>
#rows = #ktir.fold<[2, 1, 1, 2], affine_map<(core, corelet, row, time) -> (core + time * 2, 0)>>
#both = affine_map<(d0, d1) -> (d0, d1)>
#row = affine_map<(d0, d1) -> (d0)>

module attributes {ktir.stage = "scratchpad"} {
  func.func @main(%x: !torch.vtensor<[8,100],f16> {ktir.name = "x"}) -> !torch.vtensor<[8],f16> {
    %in = "ktir.upload"(%x) {memory = {space = "ddr", address = 0}}
      : (!torch.vtensor<[8,100],f16>) -> !dense
    %exp = "ktir.compute"(%in) {
      opfunc = "exp", sizes = [8, 100], maps = [#both, #both],
      fold = #rows, loop = 0, kernel = 0, memory = {space = "lx", address = 0},
      operandSegmentSizes = array<i32: 1, 0, 0>} : (!dense) -> !dense
    %sum = "ktir.compute"(%exp) {
      opfunc = "sum", sizes = [8, 100], reduced = [1], mask = 0.0, maps = [#both, #row],
      fold = #rows, loop = 0, kernel = 0, memory = {space = "ddr", address = 2048},
      operandSegmentSizes = array<i32: 1, 0, 0>} : (!dense) -> !sparse
    %out = "ktir.download"(%sum) : (!sparse) -> !torch.vtensor<[8],f16>
    return %out : !torch.vtensor<[8],f16>
  }
}
