//! What a provider tells people about itself.

/// One of an endpoint's providers, from `Endpoint::providers`.
#[derive(Clone, Debug)]
pub struct ProviderInfo {
    name: &'static str,
    device: String,
    line_rate: Option<u64>,
    properties: Vec<(&'static str, String)>,
}

impl ProviderInfo {
    #[doc(hidden)]
    pub fn new<const N: usize>(
        name: &'static str,
        device: &str,
        line_rate: Option<u64>,
        properties: [(&'static str, &dyn std::fmt::Display); N],
    ) -> Self {
        let properties = properties.map(|(name, value)| (name, value.to_string())).into();
        Self { name, device: device.to_owned(), line_rate, properties }
    }

    #[doc(hidden)]
    pub fn with(mut self, properties: impl IntoIterator<Item = (&'static str, String)>) -> Self {
        self.properties.extend(properties);
        self
    }

    /// What `Endpoint::provider` and the `provider` setting call it.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Its device and port, its interface, or `memory`.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// That port's bits a second, if the system knows them.
    pub fn line_rate(&self) -> Option<u64> {
        self.line_rate
    }

    /// Its limits and abilities, by name.
    #[doc(hidden)]
    pub fn properties(&self) -> impl Iterator<Item = (&str, &str)> {
        self.properties.iter().map(|(name, value)| (*name, &**value))
    }
}
