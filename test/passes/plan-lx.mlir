// RUN: ktir-opt %s --split-input-file --ktir-plan-lx | FileCheck %s

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
!host = !torch.vtensor<[64,256],f16>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>
#sticks = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (0, core)>>

// CHECK-LABEL: ktir.case = "in_place"
// CHECK: memory = {address = 0 : i64, space = "lx"}, {{.+}} opfunc = "exp"
// CHECK: memory = {address = 0 : i64, space = "lx"}, {{.+}} opfunc = "neg"
// CHECK-NOT: "lx"
module attributes {ktir.case = "in_place", ktir.stage = "spmd"} {
  func.func @main(%a: !host) -> !host {
    %x = "ktir.upload"(%a) : (!host) -> !x
    %e = "ktir.compute"(%x) {
      opfunc = "exp", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows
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

// CHECK-LABEL: ktir.case = "live_buffers_are_apart"
// CHECK: memory = {address = 0 : i64, space = "lx"}, {{.+}} opfunc = "exp"
// CHECK: memory = {address = 8192 : i64, space = "lx"}, {{.+}} opfunc = "neg"
module attributes {ktir.case = "live_buffers_are_apart", ktir.stage = "spmd"} {
  func.func @main(%a: !host) -> !host {
    %x = "ktir.upload"(%a) : (!host) -> !x
    %e = "ktir.compute"(%x) {
      opfunc = "exp", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows
    } : (!x) -> !x
    %n = "ktir.compute"(%e) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows
    } : (!x) -> !x
    %y = "ktir.compute"(%e, %n) {
      opfunc = "add", sizes = [64, 256], maps = [#same, #same, #same], operandSegmentSizes = array<i32: 2, 0, 0>,
      fold = #rows
    } : (!x, !x) -> !x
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

// CHECK-LABEL: ktir.case = "input_read_twice_is_staged"
// CHECK: %[[X:.+]] = "ktir.upload"
// CHECK: %[[COPY:.+]] = "ktir.compute"(%[[X]]) {{.+}} memory = {address = 0 : i64, space = "lx"}, {{.+}} opfunc = "identity"
// CHECK: "ktir.compute"(%[[COPY]], %[[COPY]])
module attributes {ktir.case = "input_read_twice_is_staged", ktir.stage = "spmd"} {
  func.func @main(%a: !host) -> !host {
    %x = "ktir.upload"(%a) : (!host) -> !x
    %y = "ktir.compute"(%x, %x) {
      opfunc = "mul", sizes = [64, 256], maps = [#same, #same, #same], operandSegmentSizes = array<i32: 2, 0, 0>,
      fold = #rows
    } : (!x, !x) -> !x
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

// Equal core counts are not enough: each core must get the same slice.
// CHECK-LABEL: ktir.case = "other_cores_read_it"
// CHECK-NOT: "lx"
module attributes {ktir.case = "other_cores_read_it", ktir.stage = "spmd"} {
  func.func @main(%a: !host) -> !host {
    %x = "ktir.upload"(%a) : (!host) -> !x
    %e = "ktir.compute"(%x) {
      opfunc = "exp", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows
    } : (!x) -> !x
    %y = "ktir.compute"(%e) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #sticks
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

// CHECK-LABEL: ktir.case = "too_large"
// CHECK-NOT: "lx"
module attributes {ktir.case = "too_large", ktir.stage = "spmd", ktir.target = {lx_bytes = 8064}} {
  func.func @main(%a: !host) -> !host {
    %x = "ktir.upload"(%a) : (!host) -> !x
    %e = "ktir.compute"(%x) {
      opfunc = "exp", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows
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

// CHECK-LABEL: ktir.case = "switched_off"
// CHECK-NOT: "lx"
module attributes {ktir.case = "switched_off", ktir.stage = "spmd", ktir.options = {lx_planning = false}} {
  func.func @main(%a: !host) -> !host {
    %x = "ktir.upload"(%a) : (!host) -> !x
    %e = "ktir.compute"(%x) {
      opfunc = "exp", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows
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
