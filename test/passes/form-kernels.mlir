// RUN: ktir-opt %s --split-input-file --ktir-form-kernels | FileCheck %s

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
!host = !torch.vtensor<[64,256],f16>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>
#sticks = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (0, core)>>

// CHECK-LABEL: ktir.case = "lx_joins_ops"
// CHECK: kernel = 0 {{.+}} opfunc = "exp"
// CHECK: kernel = 0 {{.+}} opfunc = "neg"
// CHECK: kernel = 1 {{.+}} opfunc = "abs"
module attributes {ktir.case = "lx_joins_ops", ktir.stage = "spmd"} {
  func.func @main(%a: !host) -> !host {
    %x = "ktir.upload"(%a) : (!host) -> !x
    %e = "ktir.compute"(%x) {
      opfunc = "exp", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, memory = {space = "lx", address = 0}
    } : (!x) -> !x
    %n = "ktir.compute"(%e) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows
    } : (!x) -> !x
    %y = "ktir.compute"(%n) {
      opfunc = "abs", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows
    } : (!x) -> !x
    %result = "ktir.download"(%y) : (!x) -> !host
    return %result : !host
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
!host = !torch.vtensor<[64,256],f16>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>
#sticks = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (0, core)>>
#tiled = #ktir.fold<[4, 1, 1, 2], affine_map<(core, corelet, row, time) -> (core + time * 4, 0)>>

// CHECK-LABEL: ktir.case = "loop_joins_ops"
// CHECK: kernel = 0 {{.+}} opfunc = "exp"
// CHECK: kernel = 1 {{.+}} opfunc = "neg"
// CHECK: kernel = 1 {{.+}} opfunc = "abs"
module attributes {ktir.case = "loop_joins_ops", ktir.stage = "spmd"} {
  func.func @main(%a: !host) -> !host {
    %x = "ktir.upload"(%a) : (!host) -> !x
    %e = "ktir.compute"(%x) {
      opfunc = "exp", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows
    } : (!x) -> !x
    %n = "ktir.compute"(%e) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #tiled, loop = 0
    } : (!x) -> !x
    %y = "ktir.compute"(%n) {
      opfunc = "abs", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #tiled, loop = 0
    } : (!x) -> !x
    %result = "ktir.download"(%y) : (!x) -> !host
    return %result : !host
  }
}
