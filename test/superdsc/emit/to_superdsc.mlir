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

// MANIFEST: "schema": "classic"
// MANIFEST: "buffers": [
// MANIFEST-NEXT: {"size": 2048},
// MANIFEST-NEXT: {"size": 1024}
// MANIFEST: {"bundle": "bundle_0", "arguments": [0, 2048], "sizes": [2048, 1024], "buffers": [0, 1], "rolled": false}
// MANIFEST: {"op": "copy_in", "value": "x", "address": 0, "size": 2048
// MANIFEST: {"op": "launch", "index": 0}
// MANIFEST: {"op": "copy_out", {{.*}} "address": 2048, "size": 1024

!dense = tensor<8x100xf16, #ktir.sticks<2x8x64, [1, 0, 1]>>
!sparse = tensor<8xf16, #ktir.sticks<1x8x64, [-1, 0, -1]>>

module attributes {ktir.stage = "scratchpad"} {
  func.func @main(%x: !torch.vtensor<[8,100],f16> {ktir.name = "x"}) -> !torch.vtensor<[8],f16> {
    %in = ktir.upload %x in ddr<0> : !dense
    %sum = ktir.kernel {
      %sum = ktir.time_loop 2 {
        %exp = ktir.compute exp(%in[i, j]) -> [i, j] for (i: 8, j: 100) cores(i / 2) trips(i / 2) in lx<0> : !dense
        %sum = ktir.compute sum(%exp[i, j]) -> [i] for (i: 8, reduce j: 100) mask 0.0 cores(i / 2) trips(i / 2) in ddr<2048> : !sparse
        ktir.yield %sum
      }
      ktir.yield %sum
    }
    %out = ktir.download %sum : !torch.vtensor<[8],f16>
    return %out : !torch.vtensor<[8],f16>
  }
}
