// RUN: ktir-opt %s --split-input-file --ktir-lower-to-loops | FileCheck %s

!host = !torch.vtensor<[8,100],f16>
!dense = tensor<8x100xf16, #ktir.layout<{device_size = [2, 8, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#rows = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>

// CHECK-LABEL: ktir.case = "through_lx"
// CHECK-SAME: ktir.stage = "loops"
// CHECK: %[[X:.+]] = "ktir.buffer"() {address = 0 : i64, format = "f16", size = 2048 : i64, space = "ddr"}
// CHECK: "ktir.copy_in"(%arg0, %[[X]])
// CHECK: %[[LX:.+]] = "ktir.buffer"() {address = 128 : i64, format = "f16", size = 512 : i64, space = "lx"}
// CHECK: %[[Y:.+]] = "ktir.buffer"() {address = 2048 : i64
// CHECK: "ktir.launch"(%[[X]], %[[LX]], %[[Y]]) {callee = @exp_0, kernel = 0 : i64}
// CHECK-NEXT: "ktir.copy_out"(%[[Y]])
// CHECK: func.func @exp_0(%arg0: index, %arg1: index, %arg2: index) attributes {grid = [4]}
// CHECK: "ktdp.construct_memory_view"(%arg0) {{.+}} ktir.span = 2048 : i64, {{.+}}"global"{{.+}} static_sizes = array<i64: 2, 8, 64>, static_strides = array<i64: 512, 64, 1>
// CHECK: %[[CORE:.+]] = "ktdp.get_compute_tile_id"
// CHECK: %[[ROW:.+]] = arith.muli %[[CORE]], %c2
// CHECK: "ktdp.construct_access_tile"(%{{.+}}, %c0, %[[ROW]], %c0) {{.+}} -> !ktdp.access_tile<tensor<2x2x64xindex>>
// CHECK: "ktdp.construct_memory_view"(%arg1) {{.+}}"ct_local"{{.+}} static_sizes = array<i64: 2, 2, 64>, static_strides = array<i64: 128, 64, 1>
// CHECK-NEXT: ktir.real = {{.+}}, ktir.slice =
// CHECK: arith.extf
// CHECK: math.exp
// CHECK: arith.truncf
// CHECK: ktir.opfunc = "exp"
// CHECK: arith.negf
// CHECK: ktir.opfunc = "neg"
module attributes {ktir.case = "through_lx", ktir.stage = "scratchpad"} {
  func.func @main(%host: !host {ktir.name = "x"}) -> !host {
    %x = "ktir.upload"(%host) {memory = {space = "ddr", address = 0}} : (!host) -> !dense
    %e = "ktir.compute"(%x) {
      opfunc = "exp", sizes = [8, 100], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, kernel = 0, memory = {space = "lx", address = 128}
    } : (!dense) -> !dense
    %y = "ktir.compute"(%e) {
      opfunc = "neg", sizes = [8, 100], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #rows, kernel = 0, memory = {space = "ddr", address = 2048}
    } : (!dense) -> !dense
    %result = "ktir.download"(%y) : (!dense) -> !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,64],f16>
!rows = tensor<64x64xf16, #ktir.layout<{device_size = [1, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#first_row = affine_map<(d0, d1) -> (0, d1)>
#fold = #ktir.fold<[4, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>

// Every core reads the row that core 0 has just stored, so a launch must end between the two.
// CHECK-LABEL: ktir.case = "hazard_and_sharing"
// CHECK: "ktir.launch"({{.+}}) {callee = @sub_0
// CHECK: "ktir.launch"({{.+}}) {callee = @sub_0
// CHECK: func.func @sub_0(%arg0: index, %arg1: index)
// CHECK-NOT: func.func
module attributes {ktir.case = "hazard_and_sharing", ktir.stage = "scratchpad"} {
  func.func @main(%host: !host {ktir.name = "x"}) -> !host {
    %x = "ktir.upload"(%host) {memory = {space = "ddr", address = 0}} : (!host) -> !rows
    %y = "ktir.compute"(%x, %x) {
      opfunc = "sub", sizes = [64, 64], maps = [#same, #first_row, #same], operandSegmentSizes = array<i32: 2, 0, 0>,
      fold = #fold, kernel = 0, memory = {space = "ddr", address = 8192}
    } : (!rows, !rows) -> !rows
    %z = "ktir.compute"(%y, %y) {
      opfunc = "sub", sizes = [64, 64], maps = [#same, #first_row, #same], operandSegmentSizes = array<i32: 2, 0, 0>,
      fold = #fold, kernel = 0, memory = {space = "ddr", address = 16384}
    } : (!rows, !rows) -> !rows
    %result = "ktir.download"(%z) : (!rows) -> !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[8,100],f32>
!host_sums = !torch.vtensor<[8],f32>
!dense = tensor<8x100x!ktir.dl16, #ktir.layout<{device_size = [2, 8, 64], dims = [1, 0, 1]}>>
!sparse = tensor<8x!ktir.dl16, #ktir.layout<{device_size = [1, 8, 64], dims = [-1, 0, -1]}>>

// CHECK-LABEL: ktir.case = "masked_split_mean"
// CHECK: func.func @mean_0({{.+}}) attributes {grid = [8]}
// CHECK: ktir.format = "dl16"
// CHECK: %[[HALF:.+]] = arith.remui
// Only lane 0 of the sparse result is written.
// CHECK: static_sizes = array<i64: 8>, static_strides = array<i64: 64>
// CHECK: linalg.fill
// CHECK: iterator_types = ["parallel", "reduction", "reduction"]
// CHECK: %[[REAL:.+]] = arith.cmpi slt, %{{.+}}, %c100
// CHECK: arith.select %[[REAL]]
// CHECK: "ktdp.inter_tile_produce"
// CHECK: %[[SUM:.+]] = "ktdp.inter_tile_reduce"
// CHECK: %[[LAST:.+]] = arith.cmpi eq, %[[HALF]], %c1
// CHECK: scf.if %[[LAST]]
// CHECK: arith.mulf %[[SUM]]
// CHECK: arith.truncf {{.+}} {ktir.format = "dl16"}
// CHECK: "ktdp.store"
module attributes {ktir.case = "masked_split_mean", ktir.stage = "scratchpad"} {
  func.func @main(%host: !host {ktir.name = "x"}) -> !host_sums {
    %x = "ktir.upload"(%host) {memory = {space = "ddr", address = 0}} : (!host) -> !dense
    %y = "ktir.compute"(%x) {
      opfunc = "mean", sizes = [8, 100], reduced = [1], constants = {scaling_factor = 0.01}, mask = 0.0,
      maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0)>], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #ktir.fold<[8, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core floordiv 2, core mod 2)>>,
      kernel = 0, memory = {space = "ddr", address = 2048}
    } : (!dense) -> !sparse
    %result = "ktir.download"(%y) : (!sparse) -> !host_sums
    return %result : !host_sums
  }
}

// -----

!host = !torch.vtensor<[128,64],f16>
!rows = tensor<128x64xf16, #ktir.layout<{device_size = [1, 128, 64], dims = [1, 0, 1]}>>
!columns = tensor<128x64xf16, #ktir.layout<{device_size = [2, 64, 64], dims = [0, 1, 0]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

// CHECK: #[[NEXT:.+]] = affine_map<(d0)[s0] -> ({{.+}} * 4096 + s0)>
// CHECK-LABEL: ktir.case = "restickify_in_a_time_loop"
// CHECK: scf.for %[[TRIP:.+]] = %c0 to %c2 step %c1
// CHECK-NEXT: %[[FROM:.+]] = affine.apply #[[NEXT]](%[[TRIP]])
// CHECK-NEXT: %[[TO:.+]] = affine.apply #[[NEXT]](%[[TRIP]])
// CHECK-NEXT: "ktir.launch"(%[[FROM]], %[[TO]])
// CHECK: static_sizes = array<i64: 1, 1, 64, 64>, static_strides = array<i64: 4096, 8192, 1, 64>
// CHECK: %[[BITS:.+]] = "ktdp.load"
// CHECK: static_sizes = array<i64: 1, 1, 64, 64>, static_strides = array<i64: 4096, 4096, 64, 1>
// CHECK-NOT: ktir.real
// CHECK: "ktdp.store"(%[[BITS]],
module attributes {ktir.case = "restickify_in_a_time_loop", ktir.stage = "scratchpad"} {
  func.func @main(%host: !host {ktir.name = "x"}) -> !host {
    %x = "ktir.upload"(%host) {memory = {space = "ddr", address = 0}} : (!host) -> !rows
    %y = "ktir.compute"(%x) {
      opfunc = "ReStickifyOpHBM", sizes = [128, 64], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #ktir.fold<[1, 1, 1, 2], affine_map<(core, corelet, row, time) -> (time, 0)>>,
      loop = 0, kernel = 0, memory = {space = "ddr", address = 16384}
    } : (!rows) -> !columns
    %result = "ktir.download"(%y) : (!columns) -> !host
    return %result : !host
  }
}

// -----

!host_cache = !torch.vtensor<[16,64],f16>
!host_new = !torch.vtensor<[4,64],f16>
!host_rows = !torch.vtensor<[2],si64>
!cache = tensor<16x64xf16, #ktir.layout<{device_size = [16, 1, 64], dims = [0, 1, 1]}>>
!new = tensor<4x64xf16, #ktir.layout<{device_size = [1, 4, 64], dims = [1, 0, 1]}>>
!rows = tensor<2xi32, #ktir.layout<{device_size = [1, 2, 32], dims = [-1, 0, -1]}>>

// CHECK-LABEL: ktir.case = "scatter_of_a_slice"
// CHECK: %[[CACHE:.+]] = "ktir.buffer"() {address = 0 : i64, format = "f16", resident
// CHECK: "ktir.copy_in"(%arg2, {{.+}} limit = 16
// CHECK: "ktir.launch"(%{{.+}}, %{{.+}}, %[[CACHE]])
// CHECK-NEXT: "ktir.copy_back"(%[[CACHE]], %arg0, %arg2) {{.+}} dim = 0
// The slice's offset of two rows is in the anchor, not in the pointer.
// CHECK: %[[NEW:.+]] = "ktdp.construct_memory_view"(%arg0) {{.+}} -> memref<4x1x64xf16>
// CHECK: %[[ROW:.+]] = arith.addi %{{.+}}, %c2
// CHECK: "ktdp.construct_access_tile"(%[[NEW]], %[[ROW]], %c0, %c0)
// CHECK: %[[TARGET:.+]] = "ktdp.construct_indirect_access_tile"{{.+}} per_dim_subscript_kinds = [true, false, false]
// CHECK-SAME: (memref<16x1x64xf16>, memref<2xi32>,
// CHECK: "ktdp.store"(%{{.+}}, %[[TARGET]])
module attributes {ktir.case = "scatter_of_a_slice", ktir.stage = "scratchpad"} {
  func.func @main(
      %state: !host_cache {ktir.name = "cache", ktir.kind = "buffer"},
      %values: !host_new {ktir.name = "values"}, %places: !host_rows {ktir.name = "places"}) {
    %cache = "ktir.upload"(%state) {resident, memory = {space = "ddr", address = 0}} : (!host_cache) -> !cache
    %new = "ktir.upload"(%values) {memory = {space = "ddr", address = 2048}} : (!host_new) -> !new
    %rows = "ktir.upload"(%places) {limit = 16, memory = {space = "ddr", address = 4096}} : (!host_rows) -> !rows
    %updated = "ktir.compute"(%new, %rows, %cache) {
      opfunc = "identity", sizes = [2, 64], operandSegmentSizes = array<i32: 1, 1, 1>,
      maps = [affine_map<(d0, d1) -> (d0 + 2, d1)>, affine_map<(d0, d1) -> (d0)>, affine_map<(d0, d1)[s0] -> (s0, d1)>],
      fold = #ktir.fold<[2, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core, 0)>>,
      kernel = 0, memory = {space = "ddr", address = 0}
    } : (!new, !rows, !cache) -> !cache
    "ktir.write_back"(%updated, %state, %places) {dim = 0} : (!cache, !host_cache, !host_rows) -> ()
    return
  }
}
