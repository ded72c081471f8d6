// RUN: parcomp-opt %s -p infer-batch | filecheck %s
// RUN: parcomp-opt %s -p infer-batch,infer-batch | filecheck %s
// RUN: parcomp-opt %s --auto-parallel --cluster a100:1x4 --stop-after infer-batch | filecheck %s
// RUN: parcomp-opt %s -p default-strategies --cluster a100:1x4 | filecheck %s --check-prefix ALONE

// The mean mixes the 12 time steps, so the batch is dim 1 of the input and dim 0 of the targets.
// CHECK: %x: tensor<12x8x16xf32> {nn.batch_dim = 1}
// CHECK: %y: tensor<8x16xf32> {nn.batch_dim = 0}
// CHECK: %w: tensor<16x16xf32> {nn.role = "parameter"}
// ALONE{LITERAL}: %x: tensor<12x8x16xf32> {dist.layout = #dist.layout<[[], [4:1], []]>}
func.func @main(%x: tensor<12x8x16xf32>, %y: tensor<8x16xf32>, %w: tensor<16x16xf32> {nn.role = "parameter"}) -> tensor<8x16xf32> {
  %pooled = nn.reduce_mean %x axes [0] : (tensor<12x8x16xf32>) -> tensor<8x16xf32>
  %fc = nn.matmul %pooled, %w : (tensor<8x16xf32>, tensor<16x16xf32>) -> tensor<8x16xf32>
  %error = nn.sub %fc, %y : (tensor<8x16xf32>, tensor<8x16xf32>) -> tensor<8x16xf32>
  func.return %error : tensor<8x16xf32>
}
