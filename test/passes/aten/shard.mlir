// RUN: ktir-opt %s --split-input-file --ktir-shard | FileCheck %s

!x = !torch.vtensor<[8,64],f16>
!up = !torch.vtensor<[512,64],f16>
!wide = !torch.vtensor<[8,512],f16>
!down = !torch.vtensor<[64,512],f16>

// The hidden values stay divided, so the pair costs one all-reduce. A location names a module.
// CHECK-LABEL: ktir.case = "columns_and_then_rows"
// CHECK: %arg1: !torch.vtensor<[128,64],f16>
// CHECK: ktir.shard = {blocks = 1 : i64, dim = 0 : i64, parts = 4 : i64, size = 512 : i64}
// CHECK: %arg2: !torch.vtensor<[64,128],f16>
// CHECK: ktir.shard = {blocks = 1 : i64, dim = 1 : i64, parts = 4 : i64, size = 512 : i64}
// CHECK: %[[UP:.+]] = torch.aten.linear %arg0, %arg1, {{.*}} -> !torch.vtensor<[8,128],f16>
// CHECK-NEXT: %[[RELU:.+]] = torch.aten.relu %[[UP]]
// CHECK-NEXT: %[[PART:.+]] = torch.aten.linear %[[RELU]], %arg2
// CHECK-NEXT: %[[SUM:.+]] = torch.operator "torch.ktir.all_reduce"(%[[PART]])
// CHECK-NEXT: return %[[SUM]]
module attributes {
  ktir.case = "columns_and_then_rows",
  ktir.options = {cards = 4, tp_plan = [["up", "colwise"], ["down", "rowwise"]]}
} {
  func.func @main(%x: !x, %up: !up {ktir.kind = "weight", ktir.name = "up.weight"},
                  %down: !down {ktir.kind = "weight", ktir.name = "down.weight"}) -> !x {
    %none = torch.constant.none
    %0 = torch.aten.linear %x, %up, %none : !x, !up, !torch.none -> !wide loc("up")
    %1 = torch.aten.relu %0 : !wide -> !wide
    %2 = torch.aten.linear %1, %down, %none : !wide, !down, !torch.none -> !x loc("down")
    return %2 : !x
  }
}

// -----

!x = !torch.vtensor<[8,64],f16>
!up = !torch.vtensor<[512,64],f16>
!wide = !torch.vtensor<[8,512],f16>

// CHECK-LABEL: ktir.case = "a_result_is_whole"
// CHECK: %[[UP:.+]] = torch.aten.linear {{.*}} -> !torch.vtensor<[8,256],f16>
// CHECK: torch.operator "torch.ktir.all_gather"(%[[UP]]
// CHECK: return {{.*}} : !torch.vtensor<[8,512],f16>
module attributes {
  ktir.case = "a_result_is_whole", ktir.options = {cards = 2, tp_plan = [["up", "colwise"]]}
} {
  func.func @main(%x: !x, %up: !up {ktir.kind = "weight", ktir.name = "up.weight"}) -> !wide {
    %none = torch.constant.none
    %0 = torch.aten.linear %x, %up, %none : !x, !up, !torch.none -> !wide loc("up")
    return %0 : !wide
  }
}
