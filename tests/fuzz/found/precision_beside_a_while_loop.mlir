// fuzz: {"seed": 1000075, "options": {"devices": 1, "cost_model": "classic", "random_plan": 843, "precision": "bf16-mixed"}}
builtin.module attributes {parcomp.version = 1} {
  func.func @main(
      %x4: tensor<64x8xbf16> {nn.role = "parameter"},
      %x5: tensor<i32>,
      %compare_1_value: tensor<i1>,
      %reshape_0_value: tensor<64xbf16> {nn.role = "parameter"}
  ) -> (tensor<i1>) {
    %0 = nn.constant value 0 : () -> tensor<i32>
    %1 = nn.constant value 0.0 : () -> tensor<8xbf16>
    %scan_0, %2, %3, %4 = control.scan %compare_1_value, %0, %reshape_0_value, %1, %x4, %x5 trips 1 carries 4 conditional true : (tensor<i1>, tensor<i32>, tensor<64xbf16>, tensor<8xbf16>, tensor<64x8xbf16>, tensor<i32>) -> (tensor<i1>, tensor<i32>, tensor<64xbf16>, tensor<8xbf16>) {
    ^body(%5: tensor<i1>, %6: tensor<i32>, %7: tensor<64xbf16>, %8: tensor<8xbf16>, %9: tensor<64x8xbf16>, %10: tensor<i32>):
      %11 = nn.constant value 1 : () -> tensor<i32>
      %add_0 = nn.add %6, %11 : (tensor<i32>, tensor<i32>) -> tensor<i32>
      %matmul_1 = nn.matmul %7, %9 transpose_a true : (tensor<64xbf16>, tensor<64x8xbf16>) -> tensor<8xbf16>
      %12 = nn.constant value 3 : () -> tensor<i32>
      %minimum_0 = nn.minimum %10, %12 : (tensor<i32>, tensor<i32>) -> tensor<i32>
      %compare_2 = nn.compare %add_0, %minimum_0 test lt : (tensor<i32>, tensor<i32>) -> tensor<i1>
      %cast_2 = nn.cast %matmul_1 : (tensor<8xbf16>) -> tensor<8xf32>
      %13 = nn.constant value 0.0 : () -> tensor<f32>
      %compare_3 = nn.compare %cast_2, %13 test gt : (tensor<8xf32>, tensor<f32>) -> tensor<8xi1>
      %cast_3 = nn.cast %compare_3 : (tensor<8xi1>) -> tensor<8xi32>
      %reduce_sum_1 = nn.reduce_sum %cast_3 axes [0] : (tensor<8xi32>) -> tensor<i32>
      %14 = nn.constant value 2 : () -> tensor<i32>
      %compare_4 = nn.compare %reduce_sum_1, %14 test ge : (tensor<i32>, tensor<i32>) -> tensor<i1>
      %bit_and_0 = nn.bit_and %compare_2, %compare_4 : (tensor<i1>, tensor<i1>) -> tensor<i1>
      control.yield %bit_and_0, %add_0, %7, %matmul_1 : tensor<i1>, tensor<i32>, tensor<64xbf16>, tensor<8xbf16>
    }
    func.return %scan_0 : tensor<i1>
  }
}
