fn main() {
    // The shipped pipelines are embedded, and cargo does not see into that.
    println!("cargo::rerun-if-changed=../pipelines");
}
