// RUN: parcomp-opt %s --auto-parallel --cluster a100:1x4 --train --memory-limit 1KiB --verify-diagnostics

// expected-error-re @below {{no plan fits in 1 KiB a device: {{.*}} at the peak are x (1 MiB)}}
func.func @main(
    %x: tensor<4096x256xf32> {nn.role = "batch"},
    %w1: tensor<256x256xf32> {nn.role = "parameter"},
    %w2: tensor<256x256xf32> {nn.role = "parameter"}) -> tensor<f32> {
  %up = nn.matmul %x, %w1 : (tensor<4096x256xf32>, tensor<256x256xf32>) -> tensor<4096x256xf32>
  %down = nn.matmul %up, %w2 : (tensor<4096x256xf32>, tensor<256x256xf32>) -> tensor<4096x256xf32>
  %loss = nn.reduce_mean %down axes [0, 1] : (tensor<4096x256xf32>) -> tensor<f32>
  func.return %loss : tensor<f32>
}
