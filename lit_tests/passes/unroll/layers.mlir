// RUN: parcomp-opt %s -p unroll | filecheck %s

// The trips run from the last element to the first, and the stack is in the elements' order.
// CHECK:     nn.slice %ws start [1, 0] stop [2, 4]
// CHECK:     %layers.1.scaled = nn.mul %x,
// CHECK:     nn.slice %ws start [0, 0] stop [1, 4]
// CHECK:     %layers.0.scaled = nn.mul %layers.1.scaled,
// CHECK:     [[FIRST:%.*]] = nn.reshape %layers.0.scaled
// CHECK:     [[SECOND:%.*]] = nn.reshape %layers.1.scaled
// CHECK:     nn.concat [[FIRST]], [[SECOND]] dim 0
// CHECK-NOT: control.scan
func.func @main(%x: tensor<4xf32>, %ws: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %layers, %each = control.scan %x, %ws trips 2 carries 1 slices 1 reverse true
      : (tensor<4xf32>, tensor<2x4xf32>) -> (tensor<4xf32>, tensor<2x4xf32>) {
  ^body(%h: tensor<4xf32>, %w: tensor<4xf32>):
    %scaled = nn.mul %h, %w : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
    control.yield %scaled, %scaled : tensor<4xf32>, tensor<4xf32>
  }
  func.return %each : tensor<2x4xf32>
}
