fn adopt_without_promising(ferry: &gpuferry::Ferry) {
    let _ = ferry.adopt::<u8>(0, 0x1000, 8, None, ()); // E0133
}

fn main() {}
