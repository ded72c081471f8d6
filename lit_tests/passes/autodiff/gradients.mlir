// RUN: parcomp-opt %s --split-input-file --verify-diagnostics -p autodiff | filecheck %s

// CHECK-LABEL: @backward_follows_forward
// CHECK: tensor<16x32xf32> {nn.gradient = 1}
func.func @backward_follows_forward(%x: tensor<8x16xf32> {nn.role = "batch"}, %w: tensor<16x32xf32> {nn.role = "parameter"}) -> tensor<f32> {
  %fc = nn.matmul %x, %w strategy [[8, 1], [1, 1]] : (tensor<8x16xf32>, tensor<16x32xf32>) -> tensor<8x32xf32>
  %loss = nn.reduce_sum %fc axes [0, 1] strategy [[8, 1]] : (tensor<8x32xf32>) -> tensor<f32>
  // CHECK: %fc$grad = nn.dot %x, {{.*}} phase backward{{.*}} placement {{.*}}8:1
  // CHECK: func.return %loss, %fc$grad
  func.return %loss : tensor<f32>
}

// -----

// CHECK: error: {{.*}}scalar
func.func @main(%w: tensor<4xf32> {nn.role = "parameter"}) -> tensor<4xf32> {
  %act = nn.relu %w : (tensor<4xf32>) -> tensor<4xf32>
  func.return %act : tensor<4xf32>
}

// -----

// CHECK: error: the module has no parameter to train; mark its weights {nn.role = "parameter"}
func.func @main(%x: tensor<f32>) -> tensor<f32> {
  func.return %x : tensor<f32>
}
