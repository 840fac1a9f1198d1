// A device's declaration is kept as it was written, whatever it holds.
// RUN: ktir-opt %s | ktir-opt --print-upstream | ktir-opt --print-upstream | FileCheck %s
// RUN: rm -rf %t && ktir-translate --to-upstream %s -o %t && FileCheck %s < %t/kernel.mlir
// RUN: not ktir-translate --to-upstream --intrinsics spyreop %s -o %t 2>&1 | FileCheck %s --check-prefix=STAGE

// STAGE: spyreop is written from the loops stage, but this module has no stage

// CHECK: ktdf_arch.device @imported attributes {
// CHECK-NEXT: spaces = #ktdf_arch.map<#ktdp.memory_space<global> = "DDR">
// CHECK-NEXT: } import("../no\\such.mlir")
ktdf_arch.device @imported attributes {
  spaces = #ktdf_arch.map<#ktdp.memory_space<global> = "DDR">
} import("../no\\such.mlir")

// CHECK: ktdf_arch.device @inline {
// CHECK-NEXT: %0 = memory {kind = "DDR", size = 4096 : i64}
// CHECK-NEXT: %1 = ktdf_arch.exec_unit {kind = #spyreop.reduction_kind<add>}
// CHECK-NEXT: datapath %0 to %1 : memory, exec_unit
#ddr = {kind = "DDR", size = 4096}
ktdf_arch.device @inline {
  %0 = memory #ddr
  %1 = ktdf_arch.exec_unit {kind = #spyreop.reduction_kind<add>}
  datapath %0 to %1 : memory, exec_unit
}

// CHECK: "ktdf_arch.device"() <{import_path = "a.mlir", sym_name = "generic"}> ({}) : () -> ()
"ktdf_arch.device"() <{import_path = "a.mlir", sym_name = "generic"}> ({}) : () -> ()

// CHECK: func.func @kernel({{.*}}) attributes {grid = [1], ktdf_arch.maps_to = @imported}
func.func @kernel(%x: index) attributes {grid = [1], ktdf_arch.maps_to = @imported} {
  return
}
