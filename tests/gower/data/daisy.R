# Writes table.csv, and R's results for it to daisy.json. Run it in this directory: Rscript daisy.R
library(cluster)
set.seed(1)
n <- 24
sizes <- c("XS", "S", "M", "L", "XL", "XXL")
table <- data.frame(
  income = round(rlnorm(n, 10, 1), 2),
  children = rpois(n, 2),
  constant = 7,
  region = factor(sample(c("north", "south", "east", "west"), n, TRUE)),
  size = factor(sample(c("S", "M", "XL"), n, TRUE), sizes, ordered = TRUE),
  smoker = runif(n) < 0.3,
  member = runif(n) < 0.6
)
table[matrix(runif(n * ncol(table)) < 0.15, n)] <- NA
write.csv(table, "table.csv", row.names = FALSE, na = "", quote = FALSE)

distances <- daisy(table, metric = "gower", warnType = FALSE)
results <- list(
  daisy = distances,
  numeric_daisy = daisy(as.matrix(table[c("income", "children")]), metric = "gower"),
  pam_labels = pam(distances, 3)$clustering,
  pam_silhouette = pam(distances, 3)$silinfo$avg.width,
  average_heights = sort(agnes(distances, method = "average")$height),
  diana_heights = sort(diana(distances)$height)
)
format_values <- function(x) paste(ifelse(is.na(x), "null", sprintf("%.17g", x)), collapse = ",")
entries <- sprintf('"%s": [%s]', names(results), sapply(results, format_values))
writeLines(c("{", paste(entries, collapse = ",\n"), "}"), "daisy.json")
