// RUN: rm -rf %t && ktir-translate --to-superdsc %s -o %t
// RUN: ktir-translate --verify-superdsc %t | FileCheck %s --check-prefix=SOUND
// SOUND: no faults in 1 SuperDSC file

// RUN: echo "{" > %t/manifest.json
// RUN: not ktir-translate --verify-superdsc %t 2>&1 | FileCheck %s --check-prefix=BROKEN
// BROKEN: ktir-translate: error: {{.*}}manifest.json

// RUN: ktir-translate --to-upstream --pretty %s | FileCheck %s --check-prefixes=HOST,CHECK
// RUN: ktir-translate --to-upstream %s | FileCheck %s --check-prefixes=HOST,CHECK
// HOST: ktir.launch @exp_0(

// RUN: ktir-translate --to-upstream --mlir-print-op-generic %s | FileCheck %s --check-prefixes=GENERIC,CHECK
// GENERIC: "ktir.launch"(

// RUN: ktir-translate --to-upstream %s -o %t/upstream && cat %t/upstream/*.mlir | FileCheck %s
// RUN: ktir-translate --to-upstream %t/upstream/exp_0.mlir > %t.kernel
// RUN: ktir-opt --print-upstream %t/upstream/exp_0.mlir | diff %t.kernel -
// CHECK: = ktdp.construct_memory_view
// CHECK: math.exp
// CHECK: ktdp.store

// RUN: ktir-opt %s --compile-to=loops | not ktir-translate --to-superdsc -o %t/late 2>&1 | FileCheck %s --check-prefix=LATE
// LATE: <stdin>: error: SuperDSC is written from the scratchpad stage

module attributes {ktir.stage = "torch"} {
  func.func @main(%x: !torch.vtensor<[64,128],f16>) -> !torch.vtensor<[64,128],f16> {
    %y = torch.aten.exp %x : !torch.vtensor<[64,128],f16> -> !torch.vtensor<[64,128],f16>
    return %y : !torch.vtensor<[64,128],f16>
  }
}
