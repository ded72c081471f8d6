// RUN: parcomp-opt %s -p 'dispatch-experts{devices=2 expert_imbalance=1.5}' | filecheck %s
// RUN: parcomp-opt %s -p 'dispatch-experts{devices=1}' | filecheck %s --check-prefix=ALONE

func.func @main(%x: tensor<16x8xf32>, %ids: tensor<16xi32>, %w: tensor<4x8x6xf32> {nn.role = "parameter"}) -> tensor<16x6xf32> {
  // CHECK: %up$routed = nn.grouped_matmul {{.*}} imbalance 1.5
  // ALONE: %up = nn.grouped_matmul %x, %w, %ids
  %up = nn.grouped_matmul %x, %w, %ids : (tensor<16x8xf32>, tensor<4x8x6xf32>, tensor<16xi32>) -> tensor<16x6xf32>
  func.return %up : tensor<16x6xf32>
}
