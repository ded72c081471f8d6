// RUN: parcomp-opt %s --auto-parallel --cluster a100:1x4 --train --stop-after search-strategies | filecheck %s
// RUN: parcomp-opt %s --cluster a100:1x4 -p default-strategies,shard --print-between-passes | filecheck %s --check-prefix VISIBLE

// The whole step is planned, and the module says what the plan assumes.
// CHECK: dist.lowering = {regather = true, bucket_bytes = 33554432, memory_limit = 78749371076, cluster = "a100:1x4"}
// CHECK-SAME: dist.plan = {cost_model = "time", cost = "{{.*}}", cluster = "a100:1x4"
// CHECK{LITERAL}: %up = nn.matmul %x, %w1 placement [[4:1], [], []]
// CHECK: %down$grad$1 = nn.dot {{.*}} phase backward origin down placement
// CHECK: %w1$update$2 = nn.sub {{.*}} phase update origin w1 placement

// This model plans primitives, so the pipeline decomposes first.
// VISIBLE: IR after decompose:
// VISIBLE: nn.reduce_sum %down axes [0, 1] origin loss :
// VISIBLE: IR after default-strategies:
func.func @main(
    %x: tensor<4096x256xf32> {nn.role = "batch"},
    %w1: tensor<256x256xf32> {nn.role = "parameter"},
    %w2: tensor<256x256xf32> {nn.role = "parameter"}) -> tensor<f32> {
  %up = nn.matmul %x, %w1 : (tensor<4096x256xf32>, tensor<256x256xf32>) -> tensor<4096x256xf32>
  %down = nn.matmul %up, %w2 : (tensor<4096x256xf32>, tensor<256x256xf32>) -> tensor<4096x256xf32>
  %loss = nn.reduce_mean %down axes [0, 1] : (tensor<4096x256xf32>) -> tensor<f32>
  func.return %loss : tensor<f32>
}
