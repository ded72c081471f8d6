// RUN: parcomp-opt %s -p infer-batch | filecheck %s
// RUN: parcomp-opt %s -p infer-batch,default-strategies --cluster a100:1x4 | filecheck %s --check-prefix PLAN

// A declared dim is kept and spreads to %y. The role "batch" declares dim 0, here of a second batch.
// CHECK: %x: tensor<8x16xf32> {nn.batch_dim = 1}
// CHECK: %y: tensor<16x8xf32> {nn.batch_dim = 0}
// CHECK: %z: tensor<4x8xf32> {nn.role = "batch", nn.batch_dim = 0}
func.func @main(%x: tensor<8x16xf32> {nn.batch_dim = 1}, %y: tensor<16x8xf32>, %z: tensor<4x8xf32> {nn.role = "batch"}) -> (tensor<8x16xf32>, tensor<4x8xf32>) {
  %t = nn.transpose %y perm [1, 0] : (tensor<16x8xf32>) -> tensor<8x16xf32>
  // PLAN{LITERAL}: nn.add %x, %t placement [[], [4:1]]
  %sum = nn.add %x, %t : (tensor<8x16xf32>, tensor<8x16xf32>) -> tensor<8x16xf32>
  // PLAN{LITERAL}: nn.relu %z placement [[4:1], []]
  %other = nn.relu %z : (tensor<4x8xf32>) -> tensor<4x8xf32>
  func.return %sum, %other : tensor<8x16xf32>, tensor<4x8xf32>
}
