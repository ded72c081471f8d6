// RUN: parcomp-opt %s --split-input-file -p 'shard{devices=4}' | filecheck %s

// CHECK: dist.local = true
// CHECK-LABEL: @contraction_is_pending
// CHECK{LITERAL}: %x: tensor<8x4xf32> {dist.layout = #dist.layout<[[], [4:1]]>, dist.whole = [8, 16]}
func.func @contraction_is_pending(%x: tensor<8x16xf32>, %w: tensor<16x32xf32>) -> tensor<8x32xf32> {
  // CHECK: %fc = nn.matmul %x, %w pending [4:1] : (tensor<8x4xf32>, tensor<4x32xf32>) -> tensor<8x32xf32>
  %fc = nn.matmul %x, %w strategy [[1, 4], [4, 1]] : (tensor<8x16xf32>, tensor<16x32xf32>) -> tensor<8x32xf32>
  // CHECK-NEXT{LITERAL}: dist.reshard %fc whole [8, 32] source #dist.layout<[[], []] partial sum [4:1]> target #dist.layout<[[4:1], []]>
  // CHECK-NEXT: %act = nn.relu %0 : (tensor<2x32xf32>) -> tensor<2x32xf32>
  %act = nn.relu %fc strategy [[4, 1]] : (tensor<8x32xf32>) -> tensor<8x32xf32>
  func.return %act : tensor<8x32xf32>
}

// -----

// CHECK-LABEL: @padding_is_masked
func.func @padding_is_masked(%x: tensor<10xf32>) -> tensor<f32> {
  // CHECK: dist.offset over [4:1] step 3
  // CHECK: nn.select
  // CHECK-NEXT: %top = nn.reduce_max {{.*}} : (tensor<3xf32>) -> tensor<f32>
  %top = nn.reduce_max %x axes [0] strategy [[4]] : (tensor<10xf32>) -> tensor<f32>
  func.return %top : tensor<f32>
}

// -----

// CHECK-LABEL: @window_fetches_its_halo
func.func @window_fetches_its_halo(%x: tensor<1x1x16x16xf32>, %w: tensor<1x1x3x3xf32>) -> tensor<1x1x16x16xf32> {
  // CHECK: dist.permute {{.*}} shift 1 {{.*}} -> tensor<1x1x1x16xf32>
  // CHECK: dist.permute {{.*}} shift -1 {{.*}} -> tensor<1x1x1x16xf32>
  // CHECK: nn.conv {{.*}} -> tensor<1x1x4x16xf32>
  %conv = nn.conv %x, %w padding [[1, 1], [1, 1]] strategy [[1, 1, 4, 1], [1, 1, 1, 1]] : (tensor<1x1x16x16xf32>, tensor<1x1x3x3xf32>) -> tensor<1x1x16x16xf32>
  func.return %conv : tensor<1x1x16x16xf32>
}

// -----

// CHECK-LABEL: @split_passes_through_a_reshape
func.func @split_passes_through_a_reshape(%x: tensor<2x32xf32>) -> tensor<2x8x4xf32> {
  // CHECK: nn.reshape %x : (tensor<2x8xf32>) -> tensor<2x2x4xf32>
  // CHECK-NOT: dist.reshard
  %heads = nn.reshape %x strategy [[1, 4]] : (tensor<2x32xf32>) -> tensor<2x8x4xf32>
  func.return %heads : tensor<2x8x4xf32>
}
