// RUN: parcomp-opt %s --print-debuginfo | filecheck %s
// RUN: parcomp-opt %s --print-debuginfo --auto-parallel | filecheck %s

func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %a = nn.relu %x : (tensor<8xf32>) -> tensor<8xf32>
  %b = nn.exp %a : (tensor<8xf32>) -> tensor<8xf32> loc("model.py":40:9)
  func.return %b : tensor<8xf32>
}
// CHECK: %a = nn.relu {{.*}}locations.mlir":5:3)
// CHECK: %b = nn.exp {{.*}} loc("model.py":40:9)
