// RUN: rm -rf %t && ktir-translate --to-upstream --intrinsics spyreop %s -o %t
// RUN: cat %t/*.mlir | FileCheck %s
// RUN: ktir-translate --verify-ktir %t
// RUN: not ktir-translate --to-upstream --intrinsics spyreop %s 2>&1 | FileCheck %s --check-prefix=FOLDER

// A 16-bit op is one intrinsic on what was loaded, and a float32 one stays float32.
// CHECK-DAG: spyreop.gelu %in{{[_0-9]*}} : f16
// CHECK-DAG: spyreop.softplus %in{{[_0-9]*}} beta 2.000000e+00 threshold 3.000000e+00 : f16
// CHECK-DAG: spyreop.silu %in{{[_0-9]*}} : f16
// CHECK-DAG: spyreop.compare <greaterthan> %in{{[_0-9]*}}, %in{{[_0-9]*}} : f16
// CHECK-DAG: spyreop.select %in{{[_0-9]*}}, %in{{[_0-9]*}}, %in{{[_0-9]*}} : f16
// CHECK-DAG: spyreop.rsqrt %in{{[_0-9]*}} : f32

// There is no intrinsic for tanh, which is made of sigmoids.
// CHECK-DAG: spyreop.sigmoid

// FOLDER: --intrinsics spyreop needs --to-upstream and -o FOLDER

!h = !torch.vtensor<[64,64],f16>
!f = !torch.vtensor<[64,64],f32>
!b = !torch.vtensor<[64,64],i1>
module attributes {ktir.stage = "torch"} {
  func.func @main(%a: !h, %b: !h, %c: !f) -> (!h, !h, !h, !h, !f, !h) {
    %form = torch.constant.str "tanh"
    %two = torch.constant.int 2
    %three = torch.constant.int 3
    %gelu = torch.aten.gelu %a, %form : !h, !torch.str -> !h
    %softplus = torch.aten.softplus %a, %two, %three : !h, !torch.int, !torch.int -> !h
    %silu = torch.aten.silu %a : !h -> !h
    %above = torch.aten.gt.Tensor %a, %b : !h, !h -> !b
    %larger = torch.aten.where.self %above, %a, %b : !b, !h, !h -> !h
    %rsqrt = torch.aten.rsqrt %c : !f -> !f
    %tanh = torch.aten.tanh %a : !h -> !h
    return %gelu, %softplus, %silu, %larger, %rsqrt, %tanh : !h, !h, !h, !h, !f, !h
  }
}
