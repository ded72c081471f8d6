builtin.module attributes {parcomp.version = 1, dist.devices = 4, parcomp.options = {beta = 4.000000e+02 : f64}, dist.plan = {cost_model = "classic", cost = "12288936", optimal = true}, dist.local = true} {
  func.func @main(
      %x: tensor<2x8xf32> {nn.role = "batch", dist.layout = #dist.layout<[[4:1], []]>, dist.whole = [6, 8]},
      %w: tensor<6x4xf32> {nn.role = "parameter", nn.init = "normal(0.0, 0.5)", dist.layout = #dist.layout<[[2:1], [2:2]]>, dist.whole = [12, 8]},
      %scale: tensor<6xf32> {nn.role = "buffer", dist.layout = #dist.layout<[[2:1]]>, dist.whole = [12]}
  ) -> (
      tensor<f32> {dist.layout = #dist.layout<[]>, dist.whole = []},
      tensor<6x4xf32> {nn.updates = 1, dist.layout = #dist.layout<[[2:1], [2:2]]>, dist.whole = [12, 8]}
  ) {
    %0 = dist.all_gather %x over [2:1] dim 0 reason "x to fc" : (tensor<2x8xf32>) -> tensor<4x8xf32>
    %1 = dist.all_to_all %0 over [2:2] gather 0 split 1 reason "x to fc" : (tensor<4x8xf32>) -> tensor<8x4xf32>
    %2 = nn.slice %1 start [0, 0] stop [6, 4] : (tensor<8x4xf32>) -> tensor<6x4xf32>
    %fc = nn.matmul %2, %w transpose_b true pending [2:2] : (tensor<6x4xf32>, tensor<6x4xf32>) -> tensor<6x6xf32>
    %3 = dist.all_reduce %fc over [2:2] reason "fc to scaled by/column" : (tensor<6x6xf32>) -> tensor<6x6xf32>
    %4 = dist.all_to_all %3 over [2:1] gather 1 split 0 reason "fc to scaled by/column" : (tensor<6x6xf32>) -> tensor<3x12xf32>
    %5 = dist.slice %4 over [2:2] dim 1 reason "fc to scaled by/column" : (tensor<3x12xf32>) -> tensor<3x6xf32>
    %6 = dist.permute %scale over [2:1, 2:2] to [4:1] reason "scale to scaled by/column" : (tensor<6xf32>) -> tensor<6xf32>
    %7 = nn.mul %5, %6 name "scaled by/column" : (tensor<3x6xf32>, tensor<6xf32>) -> tensor<3x6xf32>
    %8 = dist.exchange %7 whole [6, 12] source [[2:1], [2:2]] target [[4:1], []] reason "scaled by/column to clipped" : (tensor<3x6xf32>) -> tensor<2x12xf32>
    %9 = nn.constant value 0.5 : () -> tensor<f32>
    %clipped = nn.maximum %8, %9 : (tensor<2x12xf32>, tensor<f32>) -> tensor<2x12xf32>
    %10 = nn.iota dim 0 : () -> tensor<2x1xi64>
    %11 = dist.offset over [4:1] step 2 : () -> tensor<i64>
    %12 = nn.add %10, %11 : (tensor<2x1xi64>, tensor<i64>) -> tensor<2x1xi64>
    %13 = nn.constant value 6 : () -> tensor<i64>
    %14 = nn.compare %12, %13 test lt : (tensor<2x1xi64>, tensor<i64>) -> tensor<2x1xi1>
    %15 = nn.constant value 0.0 : () -> tensor<f32>
    %16 = nn.select %14, %clipped, %15 : (tensor<2x1xi1>, tensor<2x12xf32>, tensor<f32>) -> tensor<2x12xf32>
    %loss$0 = nn.reduce_sum %16 axes [0, 1] pending [4:1] : (tensor<2x12xf32>) -> tensor<f32>
    %17 = dist.all_reduce %loss$0 over [4:1] reason "loss$0 to loss$2" : (tensor<f32>) -> tensor<f32>
    %18 = nn.constant value 72.0 : () -> tensor<f32>
    %loss$2 = nn.div %17, %18 : (tensor<f32>, tensor<f32>) -> tensor<f32>
    %19 = nn.constant value 1.0 : () -> tensor<f32>
    %loss$2$grad = nn.div %19, %18 phase backward : (tensor<f32>, tensor<f32>) -> tensor<f32>
    %loss$0$grad = nn.broadcast %loss$2$grad dims [] phase backward : (tensor<f32>) -> tensor<2x12xf32>
    %clipped$grad$0 = nn.compare %8, %9 test eq phase backward : (tensor<2x12xf32>, tensor<f32>) -> tensor<2x12xi1>
    %clipped$grad$2 = nn.mul %loss$0$grad, %9 phase backward : (tensor<2x12xf32>, tensor<f32>) -> tensor<2x12xf32>
    %clipped$grad$4 = nn.select %clipped$grad$0, %clipped$grad$2, %15 phase backward : (tensor<2x12xi1>, tensor<2x12xf32>, tensor<f32>) -> tensor<2x12xf32>
    %clipped$grad$5 = nn.compare %8, %9 test gt phase backward : (tensor<2x12xf32>, tensor<f32>) -> tensor<2x12xi1>
    %clipped$grad$6 = nn.select %clipped$grad$5, %loss$0$grad, %clipped$grad$4 phase backward : (tensor<2x12xi1>, tensor<2x12xf32>, tensor<2x12xf32>) -> tensor<2x12xf32>
    %20 = dist.exchange %clipped$grad$6 whole [6, 12] source [[4:1], []] target [[2:1], [2:2]] phase backward reason "clipped$grad$6 to scaled by/column$grad" : (tensor<2x12xf32>) -> tensor<3x6xf32>
    %21 = nn.mul %20, %6 name "scaled by/column$grad" phase backward : (tensor<3x6xf32>, tensor<6xf32>) -> tensor<3x6xf32>
    %22 = dist.exchange %21 whole [6, 12] source [[2:1], [2:2]] target [[], [2:1]] phase backward reason "scaled by/column$grad to fc$grad" : (tensor<3x6xf32>) -> tensor<6x6xf32>
    %fc$grad = nn.dot %22, %2 contract [[0, 0]] phase backward : (tensor<6x6xf32>, tensor<6x4xf32>) -> tensor<6x4xf32>
    %23 = nn.constant value 0.01 : () -> tensor<f32>
    %w$update$1 = nn.mul %fc$grad, %23 phase update : (tensor<6x4xf32>, tensor<f32>) -> tensor<6x4xf32>
    %w$update$2 = nn.sub %w, %w$update$1 phase update : (tensor<6x4xf32>, tensor<6x4xf32>) -> tensor<6x4xf32>
    func.return %loss$2, %w$update$2 : tensor<f32>, tensor<6x4xf32>
  }
}
