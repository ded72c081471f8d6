// RUN: parcomp-opt %s --split-input-file --verify-diagnostics -p 'apply-optimizer{optimizer=momentum learning_rate=0.5}' | filecheck %s

// CHECK: %w.velocity: tensor<4xf32> {nn.role = "state", nn.init = "zeros", nn.like = 0}
// CHECK: tensor<4xf32> {nn.updates = 0}
// CHECK: tensor<4xf32> {nn.updates = 1}
func.func @main(%w: tensor<4xf32> {nn.role = "parameter"}) -> (tensor<f32>, tensor<4xf32> {nn.gradient = 0}) {
  %loss = nn.reduce_sum %w axes [0] : (tensor<4xf32>) -> tensor<f32>
  %grad = nn.sign %w phase backward : (tensor<4xf32>) -> tensor<4xf32>
  // CHECK: nn.mul %w.velocity, {{.*}} phase update
  // CHECK: nn.add {{.*}}, %grad phase update
  // CHECK: nn.constant value 0.5
  // CHECK: nn.sub %w, {{.*}} phase update
  func.return %loss, %grad : tensor<f32>, tensor<4xf32>
}

// -----

// CHECK: error: the module returns no gradients; run autodiff first
func.func @main(%w: tensor<f32> {nn.role = "parameter"}) -> tensor<f32> {
  func.return %w : tensor<f32>
}
