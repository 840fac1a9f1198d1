// RUN: ktir-opt %s | ktir-opt | FileCheck %s
// RUN: ktir-opt %s --cse --canonicalize | FileCheck %s --check-prefix=PURE

!host = !torch.vtensor<[4,100],f16>
!rows = !torch.vtensor<[2],si64>
!wide = tensor<4x100xf32, #ktir.layout<{device_size = [4, 4, 32], dims = [1, 0, 1], staggered = true, padding = [[1, 0.0]]}>>
!sparse = tensor<4xf32, #ktir.layout<{device_size = [1, 4, 32], dims = [-1, 0, -1]}>>
#both = affine_map<(d0, d1) -> (d0, d1)>
#first = affine_map<(d0, d1) -> (d0)>
#picked = affine_map<(d0, d1)[s0] -> (s0, d1)>

// CHECK-DAG: #[[BOTH:.+]] = affine_map<(d0, d1) -> (d0, d1)>
// CHECK-DAG: #[[FIRST:.+]] = affine_map<(d0, d1) -> (d0)>
// CHECK-DAG: #[[PICKED:.+]] = affine_map<(d0, d1)[s0] -> (s0, d1)>

// CHECK-LABEL: func.func @graph
// CHECK: %[[X:.+]] = "ktir.upload"(%arg0) {resident} : (!torch.vtensor<[4,100],f16>) -> tensor<4x100x!ktir.dl16>
// CHECK: %[[ROWS:.+]] = "ktir.upload"(%arg1) {limit = 4 : i64} : (!torch.vtensor<[2],si64>) -> tensor<2xi32>
// CHECK: %[[EMPTY:.+]] = "ktir.empty"() : () -> tensor<4x100xf16>
// CHECK: %[[Y:.+]] = "ktir.compute"(%[[X]], %[[ROWS]], %[[EMPTY]])
// CHECK-SAME: maps = [#[[BOTH]], #[[FIRST]], #[[PICKED]]], operandSegmentSizes = array<i32: 1, 1, 1>, opfunc = "identity", sizes = [2, 100]}
// CHECK: "ktir.write_back"(%[[Y]], %arg0, %arg1) {dim = 0 : i64}
// CHECK: "ktir.write_back"(%[[Y]], %arg0) {dim = 0 : i64, range = [1, 3]}
// CHECK: "ktir.download"(%[[Y]]) : (tensor<4x100xf16>) -> !torch.vtensor<[4,100],f16>
func.func @graph(%host: !host, %picks: !rows) -> !host {
  %x = "ktir.upload"(%host) {resident} : (!host) -> tensor<4x100x!ktir.dl16>
  %rows = "ktir.upload"(%picks) {limit = 4} : (!rows) -> tensor<2xi32>
  %empty = "ktir.empty"() : () -> tensor<4x100xf16>
  %y = "ktir.compute"(%x, %rows, %empty) {
    opfunc = "identity", sizes = [2, 100], maps = [#both, #first, #picked],
    operandSegmentSizes = array<i32: 1, 1, 1>
  } : (tensor<4x100x!ktir.dl16>, tensor<2xi32>, tensor<4x100xf16>) -> tensor<4x100xf16>
  "ktir.write_back"(%y, %host, %picks) {dim = 0} : (tensor<4x100xf16>, !host, !rows) -> ()
  "ktir.write_back"(%y, %host) {dim = 0, range = [1, 3]} : (tensor<4x100xf16>, !host) -> ()
  %result = "ktir.download"(%y) : (tensor<4x100xf16>) -> !host
  return %result : !host
}

// CHECK-LABEL: func.func @planned
// CHECK-SAME: #ktir.layout<{device_size = [4, 4, 32], dims = [1, 0, 1], padding = {{\[}}[1, 0.000000e+00]], staggered = true}>
// CHECK: constants = {scaling_factor = 1.000000e-02 : f64}
// CHECK-SAME: fold = #ktir.fold<[2, 1, 1, 2], {{.+}}>, kernel = 0 : i64, loop = 0 : i64
// CHECK-SAME: mask = 0.000000e+00 : f64, memory = {address = 128 : i64, space = "lx"}
// CHECK-SAME: opfunc = "mean", reduced = [1], sizes = [4, 100]}
// CHECK-SAME: -> tensor<4xf32, #ktir.layout<{device_size = [1, 4, 32], dims = [-1, 0, -1]}>>
// PURE-LABEL: func.func @planned
// PURE-NEXT: return
func.func @planned(%x: !wide) {
  %unused = "ktir.compute"(%x) {
    opfunc = "mean", sizes = [4, 100], reduced = [1], maps = [#both, #first],
    constants = {scaling_factor = 0.01}, mask = 0.0, operandSegmentSizes = array<i32: 1, 0, 0>,
    fold = #ktir.fold<[2, 1, 1, 2], affine_map<(core, corelet, row, time) -> (core + time * 2, 0)>>,
    loop = 0, kernel = 0, memory = {space = "lx", address = 128}
  } : (!wide) -> !sparse
  return
}

// CHECK-LABEL: func.func @loops
// CHECK: %[[P:.+]] = "ktir.buffer"() {address = 256 : i64, format = "f16", resident, size = 1024 : i64, space = "ddr"} : () -> index
// CHECK: "ktir.copy_in"(%arg0, %[[P]]) {dci = [{device_offset = 0 : i64, device_strides = [128, 1], host_offset = 0 : i64, host_strides = [100, 1], sizes = [4, 100]}], fill = 0.000000e+00 : f64}
// CHECK: "ktir.launch"(%[[P]], %[[P]]) {callee = @kernel, kernel = 3 : i64}
// CHECK: "ktir.copy_back"(%[[P]], %arg0, %arg1) {dci = [{{.+}}], dim = 0 : i64}
// CHECK: "ktir.copy_out"(%[[P]]) {dci = [{{.+}}]} : (index) -> !torch.vtensor<[4,100],f16>
// PURE-LABEL: func.func @loops
// PURE: ktir.copy_in
// PURE: ktir.launch
// PURE: ktir.copy_back
#dci = [{sizes = [4, 100], host_strides = [100, 1], device_strides = [128, 1], host_offset = 0, device_offset = 0}]
func.func @loops(%host: !host, %rows: !rows) -> !host {
  %p = "ktir.buffer"() {space = "ddr", address = 256, size = 1024, format = "f16", resident} : () -> index
  "ktir.copy_in"(%host, %p) {dci = #dci, fill = 0.0} : (!host, index) -> ()
  "ktir.launch"(%p, %p) {callee = @kernel, kernel = 3} : (index, index) -> ()
  "ktir.copy_back"(%p, %host, %rows) {dci = #dci, dim = 0} : (index, !host, !rows) -> ()
  %result = "ktir.copy_out"(%p) {dci = #dci} : (index) -> !host
  return %result : !host
}

func.func @kernel(%source: index, %result: index) attributes {grid = [32]} {
  return
}
