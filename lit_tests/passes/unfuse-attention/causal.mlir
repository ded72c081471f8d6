// RUN: parcomp-opt %s -p unfuse-attention | filecheck %s

func.func @main(%q: tensor<2x8x4xf32>, %k: tensor<2x8x4xf32>, %v: tensor<2x8x4xf32>) -> tensor<2x8x4xf32> {
  // CHECK-NOT: nn.attention
  // CHECK: nn.softmax {{.*}} -> tensor<2x8x8xf32>
  // CHECK-NOT: nn.attention
  %mixed = nn.attention %q, %k, %v scale 0.5 causal true : (tensor<2x8x4xf32>, tensor<2x8x4xf32>, tensor<2x8x4xf32>) -> tensor<2x8x4xf32>
  func.return %mixed : tensor<2x8x4xf32>
}
