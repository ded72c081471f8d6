// RUN: parcomp-opt %s --auto-parallel --cluster a100:1x4 --train --mode data-parallel --pin w2=4,1 --stop-after shard -o %t
// RUN: filecheck %s < %t
// RUN: parcomp-opt %t -p insert-collectives | filecheck %s --check-prefix GATHER

// A sharded weight is gathered for the forward pass, freed, and gathered again.
// CHECK: dist.reshard %w2 {{.*}} scope forward
// CHECK: dist.reshard %w2 {{.*}} scope backward

// GATHER: dist.all_gather %w2 over [4:1] dim 0 reason "w2 to down"
// GATHER: dist.all_gather %w2 over [4:1] dim 0 phase backward
func.func @main(
    %x: tensor<4096x256xf32> {nn.role = "batch"},
    %w1: tensor<256x256xf32> {nn.role = "parameter"},
    %w2: tensor<256x256xf32> {nn.role = "parameter"}) -> tensor<f32> {
  %up = nn.matmul %x, %w1 : (tensor<4096x256xf32>, tensor<256x256xf32>) -> tensor<4096x256xf32>
  %down = nn.matmul %up, %w2 : (tensor<4096x256xf32>, tensor<256x256xf32>) -> tensor<4096x256xf32>
  %loss = nn.reduce_mean %down axes [0, 1] : (tensor<4096x256xf32>) -> tensor<f32>
  func.return %loss : tensor<f32>
}
