// fuzz: {"seed": 1000177, "options": {"devices": 8, "cost_model": "time", "random_plan": 639, "micro_batches": 2, "stages": 2, "schedule": "zero-bubble"}}
builtin.module attributes {parcomp.version = 1} {
  func.func @main(
      %x0: tensor<2x4xbf16> {nn.batch_dim = 0},
      %x1: tensor<i32>
  ) -> (
      tensor<i1>,
      tensor<i32> {dist.pin = #dist.layout<[]>},
      tensor<2x4xbf16>,
      tensor<2x4xbf16>
  ) {
    %cast_0 = nn.cast %x0 chunk 0 : (tensor<2x4xbf16>) -> tensor<2x4xf32>
    %0 = nn.constant value 0.0 : () -> tensor<f32>
    %compare_0 = nn.compare %cast_0, %0 test gt chunk 1 : (tensor<2x4xf32>, tensor<f32>) -> tensor<2x4xi1>
    %cast_1 = nn.cast %compare_0 : (tensor<2x4xi1>) -> tensor<2x4xi32>
    %reduce_sum_0 = nn.reduce_sum %cast_1 axes [0, 1] : (tensor<2x4xi32>) -> tensor<i32>
    %1 = nn.constant value 2 : () -> tensor<i32>
    %compare_1 = nn.compare %reduce_sum_0, %1 test ge : (tensor<i32>, tensor<i32>) -> tensor<i1>
    %2 = nn.constant value 0 : () -> tensor<i32>
    %scan_0, %3, %4 = control.scan %compare_1, %2, %x0, %x1 trips 1 carries 3 conditional true : (tensor<i1>, tensor<i32>, tensor<2x4xbf16>, tensor<i32>) -> (tensor<i1>, tensor<i32>, tensor<2x4xbf16>) {
    ^body(%5: tensor<i1>, %6: tensor<i32>, %7: tensor<2x4xbf16>, %8: tensor<i32>):
      %9 = nn.constant value 1 : () -> tensor<i32>
      %add_0 = nn.add %6, %9 : (tensor<i32>, tensor<i32>) -> tensor<i32>
      %cast_2 = nn.cast %7 : (tensor<2x4xbf16>) -> tensor<2x4xi64>
      %dispatch_order_0 = nn.dispatch_order %cast_2 experts 2 homes 2 : (tensor<2x4xi64>) -> tensor<2x2x2xi32>
      %reshape_0 = nn.reshape %dispatch_order_0 : (tensor<2x2x2xi32>) -> tensor<2x4xi32>
      %cast_3 = nn.cast %reshape_0 : (tensor<2x4xi32>) -> tensor<2x4xbf16>
      %10 = nn.constant value 3 : () -> tensor<i32>
      %minimum_0 = nn.minimum %8, %10 : (tensor<i32>, tensor<i32>) -> tensor<i32>
      %compare_2 = nn.compare %add_0, %minimum_0 test lt : (tensor<i32>, tensor<i32>) -> tensor<i1>
      %cast_4 = nn.cast %cast_3 : (tensor<2x4xbf16>) -> tensor<2x4xf32>
      %11 = nn.constant value 0.0 : () -> tensor<f32>
      %compare_3 = nn.compare %cast_4, %11 test gt : (tensor<2x4xf32>, tensor<f32>) -> tensor<2x4xi1>
      %cast_5 = nn.cast %compare_3 : (tensor<2x4xi1>) -> tensor<2x4xi32>
      %reduce_sum_1 = nn.reduce_sum %cast_5 axes [0, 1] : (tensor<2x4xi32>) -> tensor<i32>
      %12 = nn.constant value 2 : () -> tensor<i32>
      %compare_4 = nn.compare %reduce_sum_1, %12 test ge : (tensor<i32>, tensor<i32>) -> tensor<i1>
      %bit_and_0 = nn.bit_and %compare_2, %compare_4 : (tensor<i1>, tensor<i1>) -> tensor<i1>
      control.yield %bit_and_0, %add_0, %cast_3 : tensor<i1>, tensor<i32>, tensor<2x4xbf16>
    }
    %top_k_0 = nn.top_k %4 dim 0 k 2 : (tensor<2x4xbf16>) -> tensor<2x4xbf16>
    func.return %scan_0, %3, %4, %top_k_0 : tensor<i1>, tensor<i32>, tensor<2x4xbf16>, tensor<2x4xbf16>
  }
}
