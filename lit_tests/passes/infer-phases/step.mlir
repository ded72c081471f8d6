// RUN: parcomp-opt %s -p infer-phases --split-input-file | filecheck %s
// RUN: parcomp-opt %s --auto-parallel --cluster a100:1x4 --stop-after infer-phases --split-input-file | filecheck %s

func.func @main(%w: tensor<16x4xf32> {nn.role = "state"}, %x: tensor<8x16xf32>) -> (tensor<16x4xf32> {nn.updates = 0}, tensor<f32>) {
  // CHECK: %y = nn.matmul %x, %w :
  %y = nn.matmul %x, %w : (tensor<8x16xf32>, tensor<16x4xf32>) -> tensor<8x4xf32>
  // CHECK: %loss = nn.reduce_sum %y axes [0, 1] :
  %loss = nn.reduce_sum %y axes [0, 1] : (tensor<8x4xf32>) -> tensor<f32>
  // CHECK: %xt = {{.*}} phase backward
  %xt = nn.transpose %x perm [1, 0] : (tensor<8x16xf32>) -> tensor<16x8xf32>
  // CHECK: %grad = {{.*}} phase backward
  %grad = nn.matmul %xt, %y : (tensor<16x8xf32>, tensor<8x4xf32>) -> tensor<16x4xf32>
  // CHECK: %next = {{.*}} phase update
  %next = nn.sub %w, %grad : (tensor<16x4xf32>, tensor<16x4xf32>) -> tensor<16x4xf32>
  func.return %next, %loss : tensor<16x4xf32>, tensor<f32>
}

// -----

// Phases that are written already are kept, and no others are added.
func.func @main(%w: tensor<16x4xf32> {nn.role = "state"}, %x: tensor<8x16xf32>) -> (tensor<16x4xf32> {nn.updates = 0}, tensor<f32>) {
  %y = nn.matmul %x, %w : (tensor<8x16xf32>, tensor<16x4xf32>) -> tensor<8x4xf32>
  %loss = nn.reduce_sum %y axes [0, 1] : (tensor<8x4xf32>) -> tensor<f32>
  // CHECK: %xt = nn.transpose %x perm [1, 0] :
  %xt = nn.transpose %x perm [1, 0] : (tensor<8x16xf32>) -> tensor<16x8xf32>
  // CHECK: %grad = {{.*}} phase update
  %grad = nn.matmul %xt, %y phase update : (tensor<16x8xf32>, tensor<8x4xf32>) -> tensor<16x4xf32>
  // CHECK: %next = nn.sub %w, %grad :
  %next = nn.sub %w, %grad : (tensor<16x4xf32>, tensor<16x4xf32>) -> tensor<16x4xf32>
  func.return %next, %loss : tensor<16x4xf32>, tensor<f32>
}
