// RUN: ktir-opt %s --split-input-file --verify-diagnostics --ktir-allocate | FileCheck %s

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
!host = !torch.vtensor<[64,256],f16>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>
#sticks = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (0, core)>>

// CHECK-LABEL: ktir.case = "pool_is_reused"
// CHECK-SAME: ktir.stage = "scratchpad"
// CHECK: memory = {address = 0 : i64, space = "ddr"}
// CHECK: memory = {address = 32768 : i64, space = "ddr"}, {{.+}} opfunc = "exp"
// CHECK: memory = {address = 0 : i64, space = "ddr"}, {{.+}} opfunc = "neg"
// CHECK: memory = {address = 32768 : i64, space = "ddr"}, {{.+}} opfunc = "abs"
module attributes {ktir.case = "pool_is_reused", ktir.stage = "spmd"} {
  func.func @main(%a: !host) -> !host {
    %x = "ktir.upload"(%a) : (!host) -> !x
    %e = "ktir.compute"(%x) {
      opfunc = "exp", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, kernel = 0
    } : (!x) -> !x
    %n = "ktir.compute"(%e) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, kernel = 1
    } : (!x) -> !x
    %y = "ktir.compute"(%n) {
      opfunc = "abs", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, kernel = 2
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

// CHECK-LABEL: ktir.case = "resident_keeps_its_bytes"
// CHECK: memory = {address = 0 : i64, space = "ddr"}
// CHECK: memory = {address = 32768 : i64, space = "ddr"}, {{.+}} opfunc = "exp"
// CHECK: memory = {address = 65536 : i64, space = "ddr"}, {{.+}} opfunc = "neg"
// CHECK: memory = {address = 32768 : i64, space = "ddr"}, {{.+}} opfunc = "abs"
module attributes {ktir.case = "resident_keeps_its_bytes", ktir.stage = "spmd"} {
  func.func @main(%a: !host) -> !host {
    %x = "ktir.upload"(%a) {resident} : (!host) -> !x
    %e = "ktir.compute"(%x) {
      opfunc = "exp", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, kernel = 0
    } : (!x) -> !x
    %n = "ktir.compute"(%e) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, kernel = 1
    } : (!x) -> !x
    %y = "ktir.compute"(%n) {
      opfunc = "abs", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, kernel = 2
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

// CHECK-LABEL: ktir.case = "loop_keeps_all_alive"
// CHECK: memory = {address = 0 : i64, space = "ddr"}
// CHECK: memory = {address = 32768 : i64, space = "ddr"}, {{.+}} opfunc = "exp"
// CHECK: memory = {address = 65536 : i64, space = "ddr"}, {{.+}} opfunc = "neg"
// CHECK: memory = {address = 98304 : i64, space = "ddr"}, {{.+}} opfunc = "abs"
module attributes {ktir.case = "loop_keeps_all_alive", ktir.stage = "spmd"} {
  func.func @main(%a: !host) -> !host {
    %x = "ktir.upload"(%a) : (!host) -> !x
    %e = "ktir.compute"(%x) {
      opfunc = "exp", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #tiled, loop = 0, kernel = 0
    } : (!x) -> !x
    %n = "ktir.compute"(%e) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #tiled, loop = 0, kernel = 0
    } : (!x) -> !x
    %y = "ktir.compute"(%n) {
      opfunc = "abs", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #tiled, loop = 0, kernel = 0
    } : (!x) -> !x
    %result = "ktir.download"(%y) : (!x) -> !host
    return %result : !host
  }
}
