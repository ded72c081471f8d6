// fuzz: {"seed": 15242, "options": {"devices": 1, "cost_model": "classic", "random_plan": 128, "train": true, "optimizer": "momentum"}}
builtin.module attributes {parcomp.version = 1} {
  func.func @main(
      %x3: tensor<12x1x2xbf16> {nn.role = "parameter"},
      %reduce_sum_3_value: tensor<f32> {nn.role = "parameter"},
      %reduce_sum_2_value: tensor<f32> {nn.role = "parameter"},
      %reduce_sum_0_value: tensor<f32> {nn.role = "parameter"},
      %dynamic_update_0_value: tensor<1xbf16> {nn.role = "parameter"}
  ) -> (tensor<f32>) {
    %scan_0, %0, %1, %2 = control.scan %dynamic_update_0_value, %x3, %x3 trips 2 carries 2 reverse true : (tensor<1xbf16>, tensor<12x1x2xbf16>, tensor<12x1x2xbf16>) -> (tensor<1xbf16>, tensor<12x1x2xbf16>, tensor<2x1xbf16>, tensor<2x12x1x1xbf16>) {
    ^body(%3: tensor<1xbf16>, %4: tensor<12x1x2xbf16>, %5: tensor<12x1x2xbf16>):
      %opaque_0, %6 = nn.opaque %3, %3 code "stand-in" stacked true : (tensor<1xbf16>, tensor<1xbf16>) -> (tensor<1xbf16>, tensor<1xbf16>)
      %max_pool_0 = nn.max_pool %5 window 1 stride 2 padding same : (tensor<12x1x2xbf16>) -> tensor<12x1x1xbf16>
      %reduce_min_0 = nn.reduce_min %5 axes [1] keep_dims true : (tensor<12x1x2xbf16>) -> tensor<12x1x2xbf16>
      %add_0 = nn.add %4, %reduce_min_0 : (tensor<12x1x2xbf16>, tensor<12x1x2xbf16>) -> tensor<12x1x2xbf16>
      control.yield %opaque_0, %add_0, %6, %max_pool_0 : tensor<1xbf16>, tensor<12x1x2xbf16>, tensor<1xbf16>, tensor<12x1x1xbf16>
    }
    %cast_3 = nn.cast %0 : (tensor<12x1x2xbf16>) -> tensor<12x1x2xf32>
    %cast_4 = nn.cast %x3 : (tensor<12x1x2xbf16>) -> tensor<12x1x2xf32>
    %mul_1 = nn.mul %cast_3, %cast_4 : (tensor<12x1x2xf32>, tensor<12x1x2xf32>) -> tensor<12x1x2xf32>
    %reduce_sum_1 = nn.reduce_sum %mul_1 axes [0, 1, 2] : (tensor<12x1x2xf32>) -> tensor<f32>
    %add_1 = nn.add %reduce_sum_0_value, %reduce_sum_1 : (tensor<f32>, tensor<f32>) -> tensor<f32>
    %add_2 = nn.add %add_1, %reduce_sum_2_value : (tensor<f32>, tensor<f32>) -> tensor<f32>
    %add_3 = nn.add %add_2, %reduce_sum_3_value : (tensor<f32>, tensor<f32>) -> tensor<f32>
    func.return %add_3 : tensor<f32>
  }
}
