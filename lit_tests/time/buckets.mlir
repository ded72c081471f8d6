// RUN: parcomp-opt %s --auto-parallel --cluster a100:1x4 --train --mode data-parallel --stop-after insert-collectives -o %t
// RUN: parcomp-opt %t -p fuse-collectives | filecheck %s
// RUN: sed 's/memory_limit = [0-9]*/memory_limit = 1024/' %t | parcomp-opt -p fuse-collectives | filecheck %s --check-prefix TIGHT

// The bucket size and the memory limit come from the module.
// CHECK: dist.all_reduce {{.*}} phase backward reason "2 gradients

// TIGHT: dist.all_reduce %down$grad$1
// TIGHT: dist.all_reduce %up$grad
func.func @main(
    %x: tensor<4096x256xf32> {nn.role = "batch"},
    %w1: tensor<256x256xf32> {nn.role = "parameter"},
    %w2: tensor<256x256xf32> {nn.role = "parameter"}) -> tensor<f32> {
  %up = nn.matmul %x, %w1 : (tensor<4096x256xf32>, tensor<256x256xf32>) -> tensor<4096x256xf32>
  %down = nn.matmul %up, %w2 : (tensor<4096x256xf32>, tensor<256x256xf32>) -> tensor<4096x256xf32>
  %loss = nn.reduce_mean %down axes [0, 1] : (tensor<4096x256xf32>) -> tensor<f32>
  func.return %loss : tensor<f32>
}
