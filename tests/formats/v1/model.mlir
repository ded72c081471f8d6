builtin.module attributes {parcomp.version = 1, dist.devices = 4, parcomp.options = {beta = 400.0}} {
  func.func @main(
      %x: tensor<6x8xf32> {nn.role = "batch"},
      %w: tensor<12x8xf32> {nn.role = "parameter", nn.init = "normal(0.0, 0.5)"},
      %scale: tensor<12xf32> {nn.role = "buffer", dist.pin = #dist.layout<[[2:1]]>}
  ) -> (tensor<f32>) {
    %fc = nn.matmul %x, %w transpose_b true strategy [[1, 2], [2, 2]] : (tensor<6x8xf32>, tensor<12x8xf32>) -> tensor<6x12xf32>
    %0 = nn.mul %fc, %scale name "scaled by/column" placement [[2:1], [2:2]] : (tensor<6x12xf32>, tensor<12xf32>) -> tensor<6x12xf32>
    %1 = nn.constant value 0.5 : () -> tensor<f32>
    %clipped = nn.maximum %0, %1 strategy [[4, 1], []] : (tensor<6x12xf32>, tensor<f32>) -> tensor<6x12xf32>
    %loss = nn.reduce_mean %clipped axes [0, 1] strategy [[4, 1]] : (tensor<6x12xf32>) -> tensor<f32>
    func.return %loss : tensor<f32>
  }
}
