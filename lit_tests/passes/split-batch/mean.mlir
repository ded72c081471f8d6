// RUN: parcomp-opt %s -p 'split-batch{micro-batches=4}' | filecheck %s
// RUN: parcomp-opt %s -p 'split-batch{micro-batches=3}' | filecheck %s --check-prefix=PADDED

// The sum over the batch is carried, and what does not depend on the batch stays outside.
// CHECK:      parcomp.micro_batches = 4
// CHECK:      %twice = nn.add %w, %w
// CHECK:      nn.reshape %x : (tensor<8x16xf32>) -> tensor<4x2x16xf32>
// CHECK:      control.scan {{.*}} trips 4 carries 1 slices 1
// CHECK-NEXT: ^body([[SUM:%.*]]: tensor<f32>, [[ROWS:%.*]]: tensor<2x16xf32>, [[W:%.*]]: tensor<16x4xf32>):
// CHECK-NEXT:   %fc = nn.matmul [[ROWS]], [[W]]
// CHECK-NEXT:   %total = nn.reduce_sum %fc
// CHECK-NEXT:   %total$sum = nn.add [[SUM]], %total
// CHECK:      %root = nn.sqrt %micro_batches

// The ninth row is padding, which is masked before the sum.
// PADDED: nn.pad %x, {{.*}} -> tensor<9x16xf32>
// PADDED: control.index
// PADDED: [[MASKED:%.*]] = nn.select
// PADDED: %total = nn.reduce_sum [[MASKED]]
func.func @main(%x: tensor<8x16xf32> {nn.role = "batch"}, %w: tensor<16x4xf32>) -> tensor<f32> {
  %twice = nn.add %w, %w : (tensor<16x4xf32>, tensor<16x4xf32>) -> tensor<16x4xf32>
  %fc = nn.matmul %x, %twice : (tensor<8x16xf32>, tensor<16x4xf32>) -> tensor<8x4xf32>
  %total = nn.reduce_sum %fc axes [0, 1] : (tensor<8x4xf32>) -> tensor<f32>
  %root = nn.sqrt %total : (tensor<f32>) -> tensor<f32>
  func.return %root : tensor<f32>
}
